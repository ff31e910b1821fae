"""A permutation test in every voxel, streamed through a block of voxels at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from bids_odfglow.geometry.flat import Euclidean
from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.geometry.means import frechet_mean
from bids_odfglow.stats.design import Permutations
from bids_odfglow.stats.multiplicity import false_discovery, tail_share
from bids_odfglow.stats.pseudo_f import PseudoF

HEIGHT_STEP = 0.1
"""The z of one step of `heights`."""

_CPU = torch.device("cpu")
_SLAB_VALUES = 2**24
_CPU_BLOCK_VALUES = 2**21
_GPU_BLOCK_VALUES = 2**27
# E[X^k] = 2^k Gamma(k + 1/2) / Gamma(1/2) for a chi-square X with one degree of freedom.
_ROOT_MEAN, _ROOT_SQUARE = (2**k * math.gamma(k + 0.5) / math.gamma(0.5) for k in (1 / 3, 2 / 3))


class Points(Protocol):
    """Points (voxels, participants, size): a tensor, or whatever reads one in slices of voxels."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def __getitem__(self, voxels: slice, /) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class PermutationResult:
    """A test's maps, on the CPU. Along `kept` and `permutations`, the observed one comes first."""

    usable: Tensor
    """(voxels,): finite and not constant. The others have z = 0 and p = 1, and affect nothing."""
    f: Tensor
    """(voxels,): the pseudo-F, which for scalars is t^2."""
    effect: Tensor
    """(voxels,): Cohen's d, the fitted difference over the residuals' RMS. Signed for scalars."""
    z: Tensor
    """(kept, voxels)"""
    p: Tensor
    """(kept, voxels), uncorrected."""
    maxima: Tensor
    """(permutations,): the largest z of each."""
    region_sums: Tensor
    """(regions, permutations): the sum of z over each region."""

    def pfwe(self, row: int = 0) -> Tensor:
        """p corrected for family-wise error, by the maximum statistic."""
        return torch.where(self.usable, tail_share(self.z[row], self.maxima), 1.0)

    def pfdr(self, row: int = 0) -> Tensor:
        """p corrected for the false discovery rate."""
        adjusted = torch.ones_like(self.f)
        adjusted[self.usable] = false_discovery(self.p[row, self.usable])
        return adjusted


def permutation_test(
    points: Points,
    permutations: Permutations,
    manifold: Manifold | None = None,
    *,
    keep: int = 1,
    regions: Tensor | None = None,
    heights: Tensor | None = None,
    device: torch.device = _CPU,
) -> PermutationResult:
    """Test each voxel's points, as tangent vectors at their pooled mean if on a manifold.

    `keep` permutations get maps of their own. `regions` (voxels,) numbers each voxel's region from
    0. `heights` (permutations, voxels), of bytes, is filled with z in whole steps, for TFCE.
    """
    voxels, _, size = points.shape
    manifold = manifold or Euclidean(size)
    design, count, keep = permutations.design, len(permutations), min(keep, len(permutations))
    statistic = PseudoF(permutations, manifold.dim, device)
    usable, f, sign = torch.empty(voxels, dtype=torch.bool), *torch.ones(2, voxels)
    kept_z, kept_p = torch.empty(2, keep, voxels)
    maxima = torch.full((count,), -math.inf, device=device)
    sums = torch.zeros(0 if regions is None else int(regions.max()) + 1, count, device=device)

    for at, block in _blocks(points, count, device):
        residuals, varies = statistic.residuals(_tangent_vectors(manifold, block))
        shares = statistic.shares(residuals)
        usable[at], f[at] = varies, design.df * shares[:, 0] / (1 - shares[:, 0])
        kept_p[:, at] = tail_share(shares[:, :keep], shares).T
        if manifold.dim == 1:
            sign[at] = (residuals[:, 0] @ statistic.tested).sign()
            if regions is None and heights is None:
                # Scalars share one scale, so only these few values need converting.
                kept_z[:, at] = _scalar_z(shares[:, :keep].clone(), design.df).T
                maxima = maxima.maximum(_scalar_z(shares.amax(0), design.df))
                continue
        z = _scalar_z(shares, design.df) if manifold.dim == 1 else standardise(_root(shares))
        # As indices, since a mask would be laid over every permutation of every voxel.
        unusable = (~varies).nonzero()[:, 0]
        z[unusable] = -math.inf
        maxima = maxima.maximum(z.amax(0))
        z[unusable] = 0
        kept_z[:, at] = z[:, :keep].T
        if regions is not None:
            present = regions[at].unique()
            sums[present] += (present[:, None] == regions[at]).to(z) @ z
        if heights is not None:
            heights[:, at] = z.div_(HEIGHT_STEP).clamp_(0, 255).to(torch.uint8).T

    f[~usable], kept_z[:, ~usable], kept_p[:, ~usable] = 0, 0, 1
    effect = sign * f.sqrt() / design.spread
    return PermutationResult(usable, f, effect, kept_z, kept_p, maxima.cpu(), sums.cpu())


def standardise(values: Tensor) -> Tensor:
    """Scale each row (..., permutations), in place, by its own mean and standard deviation.

    The observed labelling counts as any other, so tests on the result stay exact.
    """
    mean = values.mean(-1, keepdim=True)
    deviation = values.sub_(mean).norm(dim=-1, keepdim=True) / math.sqrt(values.shape[-1])
    # Where all permutations agree, rounding must not pass for spread.
    return values.div_(deviation.maximum(1e-3 * mean.abs()).clamp_min_(1e-20))


def _root(shares: Tensor) -> Tensor:
    """(-log(1 - share))^(1/3), in place, which is close to normal under the null.

    The logarithm is nearly a chi-square (Bartlett, 1938), whatever the effective dimension, and
    a chi-square's cube root is nearly normal (Wilson and Hilferty, 1931).
    """
    return shares.neg_().log1p_().neg_().log_().div_(3).exp_()


def _scalar_z(shares: Tensor, df: int) -> Tensor:
    """A scalar's null moments are known: (df - 1/2) times the logarithm has one degree."""
    roots = _root(shares).mul_((df - 0.5) ** (1 / 3))
    return roots.sub_(_ROOT_MEAN).div_(math.sqrt(_ROOT_SQUARE - _ROOT_MEAN**2))


def _tangent_vectors(manifold: Manifold, points: Tensor) -> Tensor:
    if isinstance(manifold, Euclidean):
        return points
    base = frechet_mean(manifold, points)[:, None]
    return manifold.components(base, manifold.log(base, points))


def _blocks(points: Points, count: int, device: torch.device) -> Iterator[tuple[slice, Tensor]]:
    """Read long runs of voxels, which suits disks, and hand out short ones, which suits caches."""
    voxels, participants, size = points.shape
    values = _CPU_BLOCK_VALUES if device.type == "cpu" else _GPU_BLOCK_VALUES
    width = 32 * max(values // max(count, participants * size) // 32, 1)
    slab = width * max(_SLAB_VALUES // (width * participants * size), 1)
    for start in range(0, voxels, slab):
        for block in points[start : start + slab].to(device).float().split(width):
            yield slice(start, start := start + len(block)), block
