"""What registration sees of a brain: FA and mean diffusivity, at a chosen coarseness."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.diffusion.grids import Grid
from bids_odfglow.diffusion.tensor import fractional_anisotropy, mean_diffusivity
from bids_odfglow.errors import DataError

LEAST_THICKNESS = 4
"""In voxels, along each axis of a brain mask."""

_TINY = 1e-4
_LEAST_WEIGHT = 0.1
_LEAST_CONTRAST = 0.05
"""In units of FA. Weaker contrast is mostly noise, and is not amplified."""


@dataclass(frozen=True, eq=False)
class Features:
    """Channels to match (channels, x, y, z), and how far each voxel counts (x, y, z)."""

    grid: Grid
    values: Tensor
    weight: Tensor

    def at(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        sampled = self.grid.sample(torch.cat([self.values, self.weight[None]]), positions)
        return sampled[:-1], sampled[-1]


@dataclass(frozen=True, eq=False)
class ScalarMaps:
    """A scan's or a template's maps, each (x, y, z)."""

    grid: Grid
    fa: Tensor
    md: Tensor
    brain: Tensor
    """From 0 to 1."""
    seen: Tensor
    """From 0 to 1: where a lack of brain is known, and not just the end of a slab."""

    @classmethod
    def of_tensors(cls, tensors: Tensor, mask: Tensor, affine: Floats) -> Self:
        """From the packed tensors (voxels, 6) of a mask, cropped to the mask's box."""
        voxels = mask.nonzero()
        if not len(voxels) or (voxels.amax(0) - voxels.amin(0)).min() + 1 < LEAST_THICKNESS:
            raise DataError(
                f"the brain is under {LEAST_THICKNESS} voxels thick, too thin to register; "
                "leave this participant out with --exclude"
            )
        corner = voxels.amin(0)
        maps = tensors.new_zeros(3, *(voxels.amax(0) - corner + 1).tolist())
        x, y, z = (voxels - corner).T
        fa = fractional_anisotropy(tensors)
        maps[:, x, y, z] = torch.stack([fa, mean_diffusivity(tensors), torch.ones_like(fa)])
        shift = np.eye(4)
        shift[:3, 3] = corner.tolist()
        fa, md, brain = maps
        return cls(Grid(tuple(fa.shape), affine @ shift), fa, md, brain, torch.ones_like(fa))

    @classmethod
    def of_tissues(cls, grey: Tensor, white: Tensor, brain: Tensor, affine: Floats) -> Self:
        """The maps that an adult brain with these shares of tissue would roughly have."""
        fluid = (1 - grey - white).clamp_min(0)
        fa, md = 0.08 + 0.05 * grey + 0.35 * white, (0.75 + 0.1 * grey + 1.75 * fluid) * 1e-3
        return cls(Grid(tuple(fa.shape), affine), fa, md, brain, torch.ones_like(fa))

    @classmethod
    def of_sums(cls, grid: Grid, sums: Tensor, count: int = 1) -> Self:
        """The mean of `count` anatomies, from the sum of their `masses`.

        Each map is averaged over those that have it there.
        """
        fa, md, brain, seen = sums
        within = brain.clamp_min(_TINY * count)
        share = brain / seen.clamp_min(max(1.0, count / 4))
        return cls(grid, fa / within, md / within, share, seen.clamp_max(1))

    def masses(self) -> Tensor:
        """The maps (4, x, y, z) in a form that may be interpolated and added."""
        return torch.stack([self.fa * self.brain, self.md * self.brain, self.brain, self.seen])

    @property
    def volume(self) -> float:
        return self.brain.sum().item() * self.grid.voxel_size**3

    def brain_positions(self) -> Tensor:
        return self.grid.positions(self.fa.device)[:, self.brain >= self.brain.max() / 2]

    def resampled(self, grid: Grid, positions: Tensor) -> "ScalarMaps":
        """On another grid, whose voxels lie at these positions (3, x, y, z) of this brain."""
        return self.of_sums(grid, self.grid.sample(self.masses(), positions))

    def coarsened(self, spacing: float) -> "ScalarMaps":
        coarse = self.grid.coarsened(spacing)
        if coarse.shape == self.grid.shape:
            return self
        return self.of_sums(coarse, self.grid.blur(self.masses(), 0.4 * spacing, coarse))

    def outline(self, spacing: float) -> Features:
        """The brain against its background, which draws two brains together from afar."""
        coarse = self.grid.coarsened(spacing)
        maps = torch.cat([self._contrasts() * self.brain, self.brain[None] / 2, self.seen[None]])
        blurred = self.grid.blur(maps, 0.6 * spacing, coarse)
        return Features(coarse, blurred[:-1] / blurred[-1].clamp_min(_TINY), blurred[-1])

    def texture(self, spacing: float, window: float) -> Features:
        """Contrast within the brain, less its local mean and over its local spread.

        Squared differences of these act as a local correlation: they ignore how high FA is in a
        region, which may differ between groups, and where a mask happens to end. `window` is the
        standard deviation of what counts as local, in units of `spacing`.
        """
        coarse = self.grid.coarsened(spacing)
        maps = torch.cat([self._contrasts() * self.brain, self.brain[None]])
        blurred = self.grid.blur(maps, 0.45 * spacing, coarse)
        weight = blurred[-1:]
        values = blurred[:-1] / weight.clamp_min(_TINY)
        support = coarse.blur(weight, window * spacing).clamp_min(_TINY)

        def local_mean(image: Tensor) -> Tensor:
            return coarse.blur(image * weight, window * spacing) / support

        centred = (values - local_mean(values)) * (weight > _TINY)
        normalised = centred * (local_mean(centred.square()) + _LEAST_CONTRAST**2).rsqrt()
        return Features(coarse, normalised, weight[0] * (weight[0] > _LEAST_WEIGHT))

    def _contrasts(self) -> Tensor:
        """FA, and diffusivity on a like scale, whatever its unit."""
        typical = self.md[self.brain >= self.brain.max() / 2].median().clamp_min(1e-12)
        return torch.stack([self.fa, (self.md / typical).clamp(0, 3) / 8])
