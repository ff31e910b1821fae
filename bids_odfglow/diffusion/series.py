"""A diffusion-weighted image in memory, with how it was acquired."""

from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from bids_odfglow.diffusion.gradients import Floats, GradientTable


@dataclass(frozen=True)
class PhaseEncoding:
    """As much of a run's phase encoding as its sidecar states."""

    axis: int | None = None
    """The voxel axis: 0, 1 or 2."""
    polarity: Literal[-1, 1] | None = None
    readout_seconds: float | None = None


UNKNOWN_ENCODING = PhaseEncoding()


@dataclass(frozen=True, eq=False)
class Series:
    """Signal (x, y, z, volumes) in float32, on the grid that `affine` places in the scanner."""

    signal: Tensor
    affine: Floats
    table: GradientTable
    encoding: PhaseEncoding = UNKNOWN_ENCODING

    @property
    def shift_per_hertz(self) -> Floats | None:
        """How far off-resonance moves the image (3,), in mm along the scanner's axes, if known."""
        axis, polarity = self.encoding.axis, self.encoding.polarity
        if axis is None or polarity is None or self.encoding.readout_seconds is None:
            return None
        return self.affine[:3, axis] * polarity * self.encoding.readout_seconds
