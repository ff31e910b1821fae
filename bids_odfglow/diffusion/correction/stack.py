"""A run's volumes in one order of axes, however the file stored them."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import reduce
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from bids_odfglow.diffusion.correction.sampling import blurred
from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.diffusion.grids import Grid
from bids_odfglow.diffusion.series import Series
from bids_odfglow.diffusion.storage import Reordering

_SUPERIOR_FIRST = np.eye(4)[:, [2, 1, 0, 3]]


@dataclass(eq=False)
class Stack:
    """A view of a run whose axes point nearest to superior, anterior and right.

    Working in this order makes every result independent of storage, and costs an axial run no
    transposition. Volumes are prepared one at a time, so that the run is never copied.
    """

    series: Series
    device: torch.device
    grid: Grid
    reordering: Reordering
    patches: dict[int, list[tuple[Tensor, Tensor]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """For some volumes, flat voxel indices and the values that replace them."""

    @classmethod
    def of(cls, series: Series, origin: Floats, device: torch.device) -> Self:
        """Millimetres are counted from `origin`, along the scanner's axes."""
        reordering = Reordering.between(series.affine, like=_SUPERIOR_FIRST)
        affine = reordering.affine(series.affine, series.signal.shape)
        affine[:3, 3] -= origin
        return cls(series, device, Grid(reordering.shape(series.signal.shape), affine), reordering)

    def __post_init__(self) -> None:
        measured = torch.zeros(self.grid.shape, dtype=torch.bool, device=self.device)
        for volume in range(len(self)):
            measured |= self.stored(volume).bool()
        self.measured = measured
        """Where any volume has signal. Elsewhere the run was masked or cropped."""
        self._gaps = (~measured).flatten().nonzero()[:, 0]
        self._nearest = self._gaps
        if len(self._gaps) and measured.any():
            nearest = ndimage.distance_transform_edt(
                ~measured.cpu().numpy(), return_distances=False, return_indices=True
            )
            flat = np.ravel_multi_index(nearest, self.grid.shape).ravel()
            self._nearest = torch.from_numpy(flat).to(self.device)[self._gaps]

    def __len__(self) -> int:
        return len(self.series.table)

    @property
    def phase_axis(self) -> int | None:
        return self.reordering.encoding(self.series.encoding).axis

    @property
    def phase_direction(self) -> Floats:
        """A unit vector along the phase-encoding axis, or zero if that is unknown."""
        if self.phase_axis is None:
            return np.zeros(3)
        return np.asarray(
            self.grid.affine[:3, self.phase_axis] / self.grid.spacing[self.phase_axis]
        )

    def stored(self, volume: int) -> Tensor:
        """A copy of one volume as it was measured, with zero for what is not finite."""
        image = self.reordering.values(self.series.signal[..., volume].to(self.device))
        return image.contiguous().nan_to_num(0.0, 0.0, 0.0)

    def image(self, volume: int) -> Tensor:
        """One volume, ready to interpolate.

        A mask's edge does not move with the head, and would make a spline ring, so the signal is
        continued beyond it.
        """
        flat = self.stored(volume).flatten()
        for voxels, values in self.patches[volume]:
            flat[voxels] = values
        flat.index_copy_(0, self._gaps, flat.index_select(0, self._nearest))
        return flat.view(self.grid.shape)

    def mean_b0(self) -> Tensor:
        """The mean of the b0s or, in a run that has none, of all volumes."""
        b0 = self.series.table.b0
        volumes = np.flatnonzero(b0 | ~b0.any()).tolist()
        return reduce(Tensor.add_, map(self.image, volumes)) / len(volumes)

    def smoothed(self, volumes: list[int], sigma_mm: float) -> tuple[Tensor, Grid]:
        """Blurred volumes (volumes, x, y, z), on as coarse a grid as the blur allows."""
        grid = self.grid.thinned(1.3 * sigma_mm)
        images = torch.empty(len(volumes), *grid.shape, device=self.device)
        for image, volume in zip(images, volumes, strict=True):
            image.copy_(blurred(self.image(volume), self.grid, sigma_mm, grid))
        return images, grid

    def as_stored(self, image: Tensor) -> Tensor:
        """An image on this grid, back in the file's order of axes."""
        return self.reordering.inverse().values(image)
