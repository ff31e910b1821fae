"""Interpolation, smoothing and convolution of images whose values lie on a manifold.

A field is a mask (x, y, z) and the points (voxels, size) of its voxels, in the order of
`image[mask]`. Each result is the weighted Frechet mean of points within the mask, so it stays on
the manifold and owes nothing to the background. A point that is not finite counts as background.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import max_pool3d, pad

from bids_odfglow.errors import DataError
from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.geometry.means import frechet_mean
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere

FWHM_PER_SIGMA = math.sqrt(8 * math.log(2))
TRUNCATION = 2.5
"""The Gaussian kernel's reach along each axis, in standard deviations."""

_TILE = 2
_STEPS = 2
"""Neighbouring voxels are close, so the mean's first guess is good and each step gains much."""


def interpolate(manifold: Manifold, points: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
    """The field (n, size) at voxel positions (n, 3): the mean of 8 corners by trilinear weights.

    A position with no corner in the mask gives NaN.
    """
    points, mask, _ = _finite(points, mask)
    rows = _rows(mask, (1, 1, 1), (1, 1, 1))
    corners = _box((2, 2, 2), mask.device)
    last = torch.tensor(rows.shape, device=mask.device) - 1
    means = []
    for block in (positions + 1).split(_block_size(len(corners) * manifold.size, points)):
        voxels = block.floor().long()[:, None] + corners
        neighbours = rows[voxels.clamp_min(0).minimum(last).unbind(-1)]
        weights = (1 - (block[:, None] - voxels).abs()).prod(-1).to(points) * (neighbours >= 0)
        means.append(_mean(manifold, _gather(points, neighbours), weights))
    return torch.cat(means)


def smooth(manifold: Manifold, points: Tensor, mask: Tensor, fwhm: Sequence[float]) -> Tensor:
    """Each voxel's mean under a Gaussian kernel of this width, in voxels along each axis."""
    lines = []
    for width, length in zip(fwhm, mask.shape, strict=True):
        sigma = width / FWHM_PER_SIGMA
        reach = min(math.floor(TRUNCATION * sigma + 0.5), length - 1)
        offsets = torch.arange(-reach, reach + 1).to(points)
        lines.append((-(offsets / max(sigma, 1e-6)).square() / 2).exp())
    kernel = torch.einsum("i,j,k->ijk", *lines)
    return points if kernel.numel() == 1 else convolve(manifold, points, mask, kernel)


def convolve(manifold: Manifold, points: Tensor, mask: Tensor, kernel: Tensor) -> Tensor:
    """(k * f)(x) = argmin_y sum_z k(x - z) d(y, f(z))^2 (Sommer and Bronstein 2020).

    The kernel (a, b, c) has odd sides and no negative weight. A voxel whose neighbours in the mask
    all weigh nothing gives NaN. The voxels of a small tile share one window of neighbours, which
    turns the mean's dot products and weighted sums into matrix products.
    """
    if kernel.ndim != 3 or not all(side % 2 for side in kernel.shape) or (kernel < 0).any():
        raise DataError("a kernel needs three odd sides and no negative weight")
    convolved = torch.full_like(points, torch.nan)
    points, mask, places = _finite(points, mask)
    # On a sphere a step leaves a hundredth of the error, so one from this near is the last.
    near = torch.finfo(points.dtype).eps ** (1 / 3) if isinstance(manifold, Sphere) else 0.0
    reach = [side // 2 for side in kernel.shape]
    rows = _rows(mask, reach, [r + _TILE for r in reach])
    margin = torch.tensor(reach, device=mask.device)
    tile = _box([_TILE] * 3, mask.device) + margin
    window = _box([_TILE + 2 * r for r in reach], mask.device)
    offsets = tile[:, None] - window
    kernel = pad(kernel, [_TILE - 1] * 6)[(offsets + margin + _TILE - 1).unbind(-1)]

    occupied = max_pool3d(pad(mask[None].float(), [0, _TILE - 1] * 3), _TILE)[0]
    for origins in (_TILE * occupied.nonzero()).split(_block_size(kernel.numel(), points)):
        targets = rows[(origins[:, None] + tile).unbind(-1)]
        neighbours = rows[(origins[:, None] + window).unbind(-1)][:, None]
        present = targets >= 0
        # Tile voxels outside the mask are dropped below, but must not breed NaN gradients.
        weights = (kernel * (neighbours >= 0).to(kernel)).add_((~present[..., None]).to(kernel))
        means = _mean(manifold, _gather(points, neighbours), weights, near)
        convolved[places[targets[present]]] = means[present]
    return convolved


def _finite(points: Tensor, mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The field's finite points, their mask and their rows. No weight of 0 would cancel a NaN."""
    finite = points.detach().sum(1).isfinite()
    if finite.all() or not finite.any():
        return points, mask, torch.arange(len(points), device=points.device)
    return points[finite], mask.masked_scatter(mask, finite), finite.nonzero()[:, 0]


def _mean(manifold: Manifold, points: Tensor, weights: Tensor, tolerance: float = 0.0) -> Tensor:
    # Tensors start from their linear mean, which is a step further off.
    steps = _STEPS + isinstance(manifold, SPD)
    return frechet_mean(manifold, points, weights, iterations=steps, tolerance=tolerance)


def _gather(points: Tensor, rows: Tensor) -> Tensor:
    return points.index_select(0, rows.clamp_min(0).flatten()).view(*rows.shape, points.shape[1])


def _rows(mask: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Each voxel's row among the points, or -1, on a padded grid."""
    rows = torch.where(mask, mask.flatten().cumsum(0).view(mask.shape) - 1, -1)
    return pad(rows, [n for axis in (2, 1, 0) for n in (before[axis], after[axis])], value=-1)


def _box(shape: Sequence[int], device: torch.device) -> Tensor:
    return torch.cartesian_prod(*(torch.arange(n, device=device) for n in shape))


def _block_size(values_each: int, like: Tensor) -> int:
    """As many items as stay in a CPU's cache, or fill a GPU."""
    return max(1, (2**26 if like.is_cuda else 2**17) // values_each)
