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
