"""From scans to a trained and calibrated ODF model."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from bids_odfglow.errors import DataError
from bids_odfglow.flow.examples import Example, validation_slab
from bids_odfglow.flow.generation import Generation, calibrate, generate
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.presets import Schedule
from bids_odfglow.flow.training import Trainer
from bids_odfglow.flow.views import View

VALIDATION_SCANS = 8
"""The first so many scans each give up a slab to validation and calibration."""
NOISIER_DRAWS = {6: 1.3, 7: 1.7}
"""These draws are the scan's own with so many times its noise.

Only a study of few scans has that many draws, and it would otherwise see little variety of noise.
"""


@dataclass(frozen=True, eq=False)
class TrainingScan:
    """Short tensors (voxels, 6) in mm^2/s and reference ODFs (voxels, count), in scanner axes."""

    tensors: Tensor
    odfs: Tensor
    mask: Tensor
    affine: NDArray[np.float64]
    white_matter: Tensor
    """The rows on which the 90% radius is calibrated."""


class Learner:
    """Trains on `load(scan, draw)`, for every draw of every scan, asking for each only when needed.

    Draw 0 is the scan's own short scan. Further draws are others from the same measurements.
    """

    def __init__(
        self,
        model: OdfGlow,
        load: Callable[[int, int], TrainingScan],
        scans: int,
        draws: int,
        schedule: Schedule,
    ) -> None:
        self.model, self._load, self._scans, self._draws = model, load, scans, draws
        self.held_out = [load(number, 0) for number in range(min(scans, VALIDATION_SCANS))]
        self._slabs = [_slab(scan, number) for number, scan in enumerate(self.held_out)]
        validation = [self._example(*pair) for pair in zip(self.held_out, self._slabs, strict=True)]
        self.trainer = Trainer(model, self, validation, schedule)

    def __len__(self) -> int:
        return self._scans * self._draws

    def __getitem__(self, index: int) -> Example:
        number, draw = divmod(index, self._draws)
        validates = number < len(self.held_out)
        scan = self.held_out[number] if validates and not draw else self._load(number, draw)
        region = scan.mask & ~self._slabs[number] if validates else scan.mask
        return replace(self._example(scan, region), extra=draw not in (0, *NOISIER_DRAWS))

    def calibrate(self) -> list[Generation]:
        """Set the 90% radius from the slabs, and return what the model makes of their scans."""
        made = [
            generate(self.model, scan.tensors, scan.mask, scan.affine) for scan in self.held_out
        ]
        held_out = []
        for generation, scan, slab in zip(made, self.held_out, self._slabs, strict=True):
            rows = slab[scan.mask]
            white = rows & scan.white_matter
            held_out.append((generation, scan.odfs, white if white.any() else rows))
        calibrate(self.model, held_out)
        return made

    def _example(self, scan: TrainingScan, region: Tensor) -> Example:
        if not region.any():
            raise DataError("a training scan is too small to spare a slab for validation")
        return self.model.example(scan.tensors, scan.odfs, scan.mask, scan.affine, region)


def _slab(scan: TrainingScan, number: int) -> Tensor:
    """A coronal slab, however the scan is stored."""
    view = View(scan.mask, scan.affine, None)
    rows = validation_slab(view.mask, number)[view.mask]
    return scan.mask.masked_scatter(scan.mask, view.scanner_values(rows[:, None]))
