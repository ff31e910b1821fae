"""From scans to a trained and calibrated ODF model."""

from collections.abc import Callable

from torch import Tensor

from bids_odfglow.errors import DataError
from bids_odfglow.flow.examples import Example, validation_slab
from bids_odfglow.flow.generation import Generation, calibrate, generate
from bids_odfglow.flow.inputs import ModelInput, TrainingScan
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.presets import Schedule
from bids_odfglow.flow.training import Trainer
from bids_odfglow.flow.views import View

VALIDATION_SCANS = 8
"""The first so many scans each give up a slab to validation and calibration."""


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
        self._slabs = [_slab(scan.short, number) for number, scan in enumerate(self.held_out)]
        validation = [self._example(*pair) for pair in zip(self.held_out, self._slabs, strict=True)]
        self.trainer = Trainer(model, self, validation, schedule)

    def __len__(self) -> int:
        return self._scans * self._draws

    def __getitem__(self, index: int) -> Example:
        number, draw = divmod(index, self._draws)
        validates = number < len(self.held_out)
        scan = self.held_out[number] if validates and not draw else self._load(number, draw)
        mask = scan.short.mask
        return self._example(scan, mask & ~self._slabs[number] if validates else mask)

    def calibrate(self) -> list[Generation]:
        """Calibrate uncertainty on the slabs, and return what the model makes of them."""
        held_out = []
        for scan, slab in zip(self.held_out, self._slabs, strict=True):
            rows = slab[scan.short.mask]
            white = rows & scan.white_matter
            held_out.append(
                (generate(self.model, scan.short), scan, white if white.any() else rows)
            )
        calibrate(self.model, held_out)
        return [made for made, _, _ in held_out]

    def _example(self, scan: TrainingScan, region: Tensor) -> Example:
        if not region.any():
            raise DataError("a training scan is too small to spare a slab for validation")
        return self.model.example(scan.short, scan.odfs, scan.fods, region)


def _slab(scan: ModelInput, number: int) -> Tensor:
    """A coronal slab, however the scan is stored."""
    view = View(scan.mask, scan.affine, None)
    rows = validation_slab(view.mask, number)[view.mask]
    return scan.mask.masked_scatter(scan.mask, view.scanner_values(rows[:, None]))
