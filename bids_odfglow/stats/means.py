"""A group's mean ODF field, and its members' spread about it."""

import torch
from torch import Tensor

from bids_odfglow.geometry.bridges import diffusion_mean
from bids_odfglow.geometry.means import frechet_mean
from bids_odfglow.geometry.odf import ROOT_SPHERE, odf_of_root
from bids_odfglow.stats.permutation import Points

_POINTS_AT_ONCE = 2**16


def mean_odfs(
    roots: Points, diffusion_time: float | None, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Mean ODFs (voxels, 45) and spreads (voxels,), both zero where a point is not finite.

    The mean is the diffusion mean at this time or, without one, the Frechet mean.
    """
    voxels, participants, size = roots.shape
    odfs, spread = torch.zeros(voxels, size), torch.zeros(voxels)
    width = max(_POINTS_AT_ONCE // participants, 1024)
    for start in range(0, voxels, width):
        points = roots[start : start + width]
        finite = points.sum((1, 2)).isfinite().nonzero()[:, 0]
        points = points[finite].to(generator.device)
        if diffusion_time is None:
            mean = frechet_mean(ROOT_SPHERE, points)
        else:
            mean = diffusion_mean(ROOT_SPHERE, points, None, diffusion_time, generator=generator)
        distances = ROOT_SPHERE.distance(mean[:, None], points)
        odfs[start + finite] = odf_of_root(mean).cpu()
        spread[start + finite] = distances.square().mean(1).sqrt().cpu()
    return odfs, spread
