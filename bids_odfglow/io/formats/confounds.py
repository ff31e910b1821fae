"""The table of each volume's motion and outliers."""

import csv
import math
import statistics
from pathlib import Path

import numpy as np

from bids_odfglow.diffusion.correction.results import Confounds
from bids_odfglow.errors import InputError
from bids_odfglow.io.files import write_text

_DISPLACEMENT = "framewise_displacement"
_COLUMNS = (
    *("trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z"),
    *(_DISPLACEMENT, "outlier_slices"),
)


def write_confounds(path: Path, confounds: Confounds) -> Path:
    """One row a volume, in millimetres and radians, under fMRIPrep's and QSIPrep's names."""
    motion = [confounds.translations, confounds.rotations, confounds.framewise_displacement]
    values = np.column_stack([*motion, confounds.outlier_slices]).round(6) + 0.0
    rows = [["n/a" if math.isnan(value) else f"{value:g}" for value in row] for row in values]
    return write_text(path, "".join("\t".join(row) + "\n" for row in [list(_COLUMNS), *rows]))


def mean_framewise_displacement(path: Path) -> float | None:
    """In millimetres, from our table or QSIPrep's; None if the table does not have it."""
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            cells = [row.get(_DISPLACEMENT) for row in csv.DictReader(file, delimiter="\t")]
        values = [float(cell) for cell in cells if cell and cell != "n/a"]
    except ValueError as error:
        raise InputError(path, f"not a table of confounds ({error})") from error
    known = [value for value in values if math.isfinite(value)]
    return statistics.fmean(known) if known else None
