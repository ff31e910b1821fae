"""The pseudo-F of a linear model on vectors (Anderson, 2001), for all relabellings at once.

Let R (n, d) be a voxel's residuals from the blocks and covariates, scaled to unit length, x the
tested column and Q the covariates. Freedman and Lane (1983) permute R, which is the same as
permuting the rows of x and Q. The share of the variance that x explains is then

    share = |x'R|^2 / (1 - |Q'R|^2),    F = df share / (1 - share).

Both squared lengths are also linear in the Gram matrix RR', whose size does not depend on d.
"""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.stats.design import Relabellings

_RESOLUTION = 1e-6
"""Variation below this share of the values themselves is float32's rounding."""
_TINY = 1e-12
_MOST_GRAM_WEIGHTS = 2**26


def tile_values(device: torch.device) -> int:
    """How many values to work on at once: what a CPU keeps in cache, or what fills a GPU."""
    return 2**20 if device.type == "cpu" else 2**27


class PseudoF:
    """The statistic of vectors with `dim` values, under each of the relabellings."""

    def __init__(self, relabellings: Relabellings, dim: int, device: torch.device) -> None:
        design = relabellings.design
        nuisance = np.hstack([design.blocks, design.covariates])
        self._nuisance = torch.from_numpy(nuisance).to(device, torch.float32)
        self._repeats = torch.from_numpy(relabellings.repeats()).to(device)

        columns = torch.from_numpy(np.vstack([design.tested, design.covariates.T]))
        columns = columns.to(device, torch.float32)
        self.tested = columns[0]
        relabelled = columns[:, torch.from_numpy(relabellings.orders.T).to(device)]
        count, n, _ = relabelled.shape
        gram_cost = n * (n + 1) // 2 * min(count, 2)
        by_gram = gram_cost < min(n * dim * count, _MOST_GRAM_WEIGHTS / len(relabellings))
        self._pairs = torch.triu_indices(n, n, device=device) if by_gram else None
        self._weights = list(relabelled)
        if self._pairs is not None:
            parts = relabelled[:1], relabelled[1:]
            self._weights = [_pair_up(part, self._pairs) for part in parts if len(part)]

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
        """The explained share (voxels, relabellings), between 0 and 1."""
        if self._pairs is None:
            explained, *covaried = (_squared_lengths(residuals, w) for w in self._weights)
        else:
            gram = (residuals.mT @ residuals)[:, self._pairs[0], self._pairs[1]]
            explained, *covaried = (gram @ weights for weights in self._weights)
        if covaried:
            explained /= reduce(Tensor.sub_, covaried, torch.ones_like(explained)).clamp_min_(_TINY)
        # Rounding must not break the ties that decide the smallest p-values.
        explained[:, self._repeats] = explained[:, :1].clone()
        return explained.clamp_(_TINY, 1 - _RESOLUTION)


def _squared_lengths(residuals: Tensor, columns: Tensor) -> Tensor:
    """|c'R|^2 (voxels, relabellings), for R' (voxels, d, n) and columns (n, relabellings)."""
    voxels, dim, _ = residuals.shape
    if dim == 1:
        return (residuals[:, 0] @ columns).square_()
    width = max(tile_values(residuals.device) // (voxels * dim), 1)
    lengths = residuals.new_empty(voxels, columns.shape[1])
    for tile, into in zip(columns.split(width, 1), lengths.split(width, 1), strict=True):
        torch.sum((residuals.flatten(0, 1) @ tile).square_().view(voxels, dim, -1), 1, out=into)
    return lengths


def _pair_up(columns: Tensor, pairs: Tensor) -> Tensor:
    """Weights (pairs, relabellings) on the upper triangle of RR' that sum the |c'R|^2."""
    first, second = pairs
    products = reduce(Tensor.add_, (column[first] * column[second] for column in columns))
    return products.mul_(torch.where(first == second, 1, 2)[:, None])
