"""How near predicted ODFs come to reference ODFs. Each measure gives one value a voxel."""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from bids_odfglow.geometry.harmonics import harmonic_order, harmonics, spiral_directions

WHITE_MATTER_FA = 0.25

_PEAK_DIRECTIONS = 1000
_PEAK_NEIGHBOURS = 8
_PEAK_SHARE = 0.5
_PEAK_SEPARATION_DEGREES = 25
_MOST_PEAKS = 3
_PEAK_CANDIDATES = 12
_PEAK_BLOCK = 240


def white_matter(mask: Tensor, fa: Tensor) -> Tensor:
    """Which rows (voxels,) lie in the once-eroded mask and have FA above 0.25."""
    from scipy.ndimage import binary_erosion, generate_binary_structure

    # A slab of one or two slices would erode to nothing across its thickness.
    reach = tuple(slice(None) if size > 2 else slice(1, 2) for size in mask.shape)
    eroded = binary_erosion(mask.cpu().numpy(), generate_binary_structure(3, 1)[reach])
    return torch.from_numpy(eroded).to(mask)[mask] & (fa > WHITE_MATTER_FA)


def paper_error(first: Tensor, second: Tensor) -> Tensor:
    """The summed squared difference of the 362 probabilities, from amplitudes (voxels, 181)."""
    return (first.square() - second.square()).square().sum(-1) / 2


def angular_correlation(first: Tensor, second: Tensor) -> Tensor:
    """The cosine between ODFs' harmonics above order 0 (Anderson 2005); NaN for a uniform one."""
    count = max(first.shape[-1], second.shape[-1])
    u, v = (pad(odf, (0, count - odf.shape[-1]))[..., 1:] for odf in (first, second))
    cosine: Tensor = (u * v).sum(-1) / (u.norm(dim=-1) * v.norm(dim=-1))
    return cosine


def peaks(odfs: Tensor) -> Tensor:
    """Up to three peak directions (voxels, 3, 3), the highest first, and zeros for the rest.

    A peak reaches half of the ODF's range and lies 25 degrees from any higher one, as in DIPY.
    """
    directions, neighbours = (x.to(odfs.device) for x in _peak_sphere())
    basis = harmonics(directions, harmonic_order(odfs.shape[-1])).to(odfs)
    maxima = [_local_maxima(basis @ block.T, neighbours) for block in odfs.split(_PEAK_BLOCK)]
    heights, places = (torch.cat(parts) for parts in zip(*maxima, strict=True))
    candidates, found = directions.to(odfs)[places], []
    for _ in range(_MOST_PEAKS):
        height, index = heights.max(-1, keepdim=True)
        found.append(candidates.take_along_dim(index[..., None], 1) * (height > 0)[..., None])
        cosines = (found[-1] * candidates).sum(-1).abs()
        heights = heights * (cosines <= np.cos(np.radians(_PEAK_SEPARATION_DEGREES)))
    return torch.cat(found, 1)


def _local_maxima(values: Tensor, neighbours: Tensor) -> tuple[Tensor, Tensor]:
    """The heights and places (voxels, k) of the highest, from values (directions, voxels)."""
    values -= values.amin(0).clamp_min(0)
    needed = (_PEAK_SHARE * values.amax(0).clamp_min(1e-5)).expand_as(values).clone()
    for neighbour in neighbours.T:
        torch.maximum(needed, values.index_select(0, neighbour), out=needed)
    heights, places = values.mul_(needed.le_(values)).T.topk(_PEAK_CANDIDATES)
    return heights, places


def crossing_errors(predicted: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Errors of `peaks` in the voxels where the reference has several.

    The first is the absolute difference in their number. The second is the mean angle, in degrees,
    from each reference peak to the nearest predicted one, and NaN where none is predicted.
    """
    crossing = reference[:, 1].any(-1)
    predicted, reference = predicted[crossing], reference[crossing]
    found, true = predicted.any(-1), reference.any(-1)
    angles = (reference @ predicted.mT).abs().amax(-1).clamp_max(1).acos().rad2deg()
    mean_angle = (angles * true).sum(-1) / true.sum(-1)
    return (found.sum(-1) - true.sum(-1)).abs().float(), mean_angle.where(found[:, 0], torch.nan)


@cache
def _peak_sphere() -> tuple[Tensor, Tensor]:
    directions = spiral_directions(_PEAK_DIRECTIONS)
    nearest = (directions @ directions.T).abs().topk(_PEAK_NEIGHBOURS + 1).indices
    return directions, nearest[:, 1:]
