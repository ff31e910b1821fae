"""The pseudo-F of a linear model on vectors (Anderson, 2001), for all permutations at once.

Let R (n, d) be a voxel's residuals from the blocks and covariates, scaled to unit length, x the
tested column and Q the covariates. Freedman and Lane (1983) permute R, which is the same as
permuting the rows of x and Q. The share of the variance that x explains is then

    share = |x'R|^2 / (1 - |Q'R|^2),    F = df share / (1 - share).
"""

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.stats.design import Permutations
from bids_odfglow.stats.projections import cheapest_projection

_RESOLUTION = 1e-6
"""Variation below this share of the values themselves is float32's rounding."""
_TINY = 1e-12


class PseudoF:
    """The statistic of vectors with `dim` values, under each of the permutations."""

    def __init__(self, permutations: Permutations, dim: int, device: torch.device) -> None:
        design, orders = permutations.design, torch.from_numpy(permutations.orders.T).to(device)
        tested = design.tested
        if design.labels.max() == 1 and not design.covariates.size:
            # R has no block means, so the bare labels give the same x'R, and allow a faster route.
            tested = (design.labels - 0.5) / design.spread
        self.tested, nuisance, covariates = (
            torch.from_numpy(columns).to(device, torch.float32)
            for columns in (
                tested,
                np.hstack([design.blocks, design.covariates]),
                design.covariates,
            )
        )
        self._nuisance = nuisance
        self._repeats = torch.from_numpy(permutations.repeats()).to(device)
        self._explained = cheapest_projection(self.tested[orders][None], dim)
        self._covaried = None
        if design.covariates.size:
            self._covaried = cheapest_projection(covariates.T[:, orders], dim)

    def residuals(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """R' (voxels, d, n) of vectors (voxels, n, d), and which voxels are finite and vary.

        The other voxels' residuals are zero.
        """
        # Taking one participant off first is exact for close values, whatever their offset.
        shifted = (vectors - vectors[:, :1]).mT.contiguous()
        residuals = shifted - shifted @ self._nuisance @ self._nuisance.T
        length = torch.linalg.vector_norm(residuals, dim=(1, 2), keepdim=True)
        usable = length > _RESOLUTION * torch.linalg.vector_norm(vectors, dim=(1, 2), keepdim=True)
        return torch.where(usable, residuals / length, 0.0), usable.flatten()

    def shares(self, residuals: Tensor) -> Tensor:
        """The explained share (voxels, permutations), between 0 and 1."""
        explained = self._explained(residuals)
        if self._covaried:
            explained /= self._covaried(residuals).neg_().add_(1).clamp_min_(_TINY)
        # Rounding must not break the ties that decide the smallest p-values.
        explained[:, self._repeats] = explained[:, :1].clone()
        return explained.clamp_(_TINY, 1 - _RESOLUTION)
