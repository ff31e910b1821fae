"""The unit of alignment: volumes that can be compared with each other directly."""

from dataclasses import dataclass

import numpy as np

from bids_odfglow.diffusion.correction.warps import Warps, rigid, rigid_parameters, rigid_size
from bids_odfglow.diffusion.gradients import Floats, Indices

MIN_VOLUMES = 6
"""With fewer in a shell, its eddy currents and outliers cannot be told from its contrast."""


@dataclass(frozen=True, eq=False)
class Shell:
    """The volumes of a run that share a contrast: one b-value's, or the b0s."""

    warps: Warps
    volumes: Indices

    @classmethod
    def all_of(cls, warps: Warps) -> list["Shell"]:
        table = warps.stack.series.table
        return [cls(warps, v) for v in (np.flatnonzero(table.b0), *table.shells()) if len(v)]

    @property
    def bval(self) -> float:
        """Zero for the b0s."""
        table = self.warps.stack.series.table[self.volumes]
        return float((table.bvals * table.weighted).mean())

    @property
    def is_full(self) -> bool:
        """Whether the shell is weighted, and has volumes enough to predict each other."""
        return self.bval > 0 and len(self.volumes) >= MIN_VOLUMES

    @property
    def has_eddy(self) -> bool:
        return self.is_full and self.warps.stack.phase_axis is not None

    @property
    def scatter_mm(self) -> float:
        """How far the volumes lie from their mean pose."""
        return float(rigid_size(rigid_parameters(self.warps.poses[self.volumes]).std(0)))

    def move(self, steps: Floats) -> None:
        """Compose the poses with rigid steps (6,) or (volumes, 6) of the reference."""
        self.warps.poses[self.volumes] @= rigid(steps)
