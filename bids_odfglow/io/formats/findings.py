"""Working files that hold a measure's small p-values, a sparse matrix for each correction."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file
from scipy import sparse

from bids_odfglow.io.files import replacing
from bids_odfglow.records.group import CORRECTIONS

_PARTS = ("data", "indices", "indptr", "shape")


def write_findings(path: Path, findings: Mapping[str, sparse.csr_array]) -> Path:
    arrays = {
        f"{correction}.{part}": np.asarray(getattr(matrix, part))
        for correction, matrix in findings.items()
        for part in _PARTS
    }
    with replacing(path) as partial:
        save_file(arrays, partial)
    return path


def read_findings(path: Path) -> dict[str, sparse.csr_array]:
    arrays, findings = load_file(path), {}
    for correction in CORRECTIONS:
        *compressed, shape = (arrays[f"{correction}.{part}"] for part in _PARTS)
        findings[correction] = sparse.csr_array(tuple(compressed), tuple(shape))
    return findings
