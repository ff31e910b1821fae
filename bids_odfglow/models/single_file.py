"""One tensor image in, one ODF image out, without BIDS."""

from pathlib import Path

import numpy as np
from torch import Tensor

from bids_odfglow.diffusion.coherence import check_tensors
from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.diffusion.novelty import Novelty
from bids_odfglow.errors import InputError, blaming
from bids_odfglow.flow.inputs import ModelInput
from bids_odfglow.io.bids.names import IMAGE_EXTENSIONS
from bids_odfglow.io.derivatives.generated import GENERATED_MAPS
from bids_odfglow.io.derivatives.names import sidecar_of, write_sidecar
from bids_odfglow.io.files import check_writable
from bids_odfglow.io.formats.images import read_header, read_mask, write_voxels
from bids_odfglow.io.formats.models import load_model, model_name
from bids_odfglow.io.formats.tensor_layouts import read_tensors
from bids_odfglow.io.text import read_json
from bids_odfglow.models.prediction import check_plausible, nearest_learned, predict
from bids_odfglow.settings import TensorLayout

UNITS = {"mm2/s": 1.0, "um2/ms": 1e-3, "m2/s": 1e6}


def generate_file(
    tensor_file: Path,
    odf_file: Path,
    layout: TensorLayout,
    model_file: Path,
    device: str,
    *,
    units: str = "mm2/s",
    mask_file: Path | None = None,
    uncertainty_file: Path | None = None,
    fod_file: Path | None = None,
    peaks_file: Path | None = None,
    trust_axes: bool = False,
) -> Novelty:
    """Write the ODFs and their sidecar, and return how unlike the training data the tensors are."""
    outputs = {
        "odf": odf_file,
        "uncertainty": uncertainty_file,
        "fod": fod_file,
        "peaks": peaks_file,
    }
    _check_targets([*outputs.values()], [tensor_file, mask_file])
    model, card = load_model(model_file, device)
    fibres = bool(fod_file or peaks_file)
    if fibres and not model.architecture.fibres:
        raise InputError(model_file, "predicts no fibres; leave out --fod and --peaks, or --model")
    tensors, mask, affine = read_tensors(tensor_file, layout)
    if mask_file is not None:
        brain = _matching_mask(mask_file, mask, affine)
        tensors, mask = tensors[brain[mask]], mask & brain
    tensors = tensors * UNITS[units]
    with blaming(tensor_file):
        check_plausible(tensors)
    verdict = check_tensors(tensors, mask, affine)
    if verdict.clearly_wrong and not trust_axes:
        raise InputError(
            tensor_file,
            f"read as {layout}, its fibres look flipped or swapped (they run far more coherently "
            f"if you {verdict.remedy}); check --layout and the gradient table, "
            "or add --trust-gradients",
        )
    scan = ModelInput(tensors, mask, affine, wanted=nearest_learned(card))
    predicted = predict(model, card, scan, fibres=fibres, check=verdict)
    common = predicted.sidecar(model_name(model_file), model_file)
    for name, path in outputs.items():
        kind = GENERATED_MAPS[name]
        if path is not None and (values := kind.values(predicted.generation)) is not None:
            write_voxels(path, values, mask, affine)
            write_sidecar(path, {**kind.fields, **common, "Sources": [tensor_file.name]})
    return predicted.novelty


def _check_targets(outputs: list[Path | None], inputs: list[Path | None]) -> None:
    """An output may replace only an earlier one of ours, never an input or another file."""
    taken = [sidecar_of(path.resolve()) for path in inputs if path]
    for path in filter(None, outputs):
        if not path.name.endswith(IMAGE_EXTENSIONS):
            raise InputError(path, "must end in .nii or .nii.gz")
        if sidecar_of(path.resolve()) in taken:
            raise InputError(path, "has the name of another file of this command; choose a new one")
        taken.append(sidecar_of(path.resolve()))
        sidecar = sidecar_of(path)
        ours = sidecar.is_file() and read_json(sidecar).get("Synthetic") is True
        for file in (path, sidecar):
            if not ours and file.exists() and file.stat().st_size:
                raise InputError(file, "exists, and is no earlier output; choose a new name")
        check_writable(path.parent)


def _matching_mask(path: Path, like: Tensor, affine: Floats) -> Tensor:
    header = read_header(path)
    if header.shape != like.shape or not np.allclose(header.affine, affine, atol=1e-2):
        raise InputError(path, "is not on the tensor image's grid; resample it first")
    return read_mask(path)
