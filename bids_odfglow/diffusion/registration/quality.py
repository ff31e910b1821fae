"""How well each scan was registered, which stand out, and where all can be compared."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.registration.anatomy import ScalarMaps

LEAST_FA = 0.15
LEAST_CORRELATION = 0.5
_DEVIATIONS = 3.5
"""Robust standard deviations below the median (Iglewicz and Hoaglin 1993)."""
_LEAST_GAP = 0.05
"""In a very even cohort, a shortfall smaller than this is many deviations and still harmless."""


def covered(anatomy: ScalarMaps) -> Tensor:
    return anatomy.brain > 0.5


def fa_correlation(moved: ScalarMaps, template: ScalarMaps) -> float:
    """Pearson's correlation of FA over the voxels that both brains hold; 0 if there are none."""
    both = covered(moved) & covered(template)
    if both.sum() < 2:
        return 0.0
    return torch.stack([moved.fa[both], template.fa[both]]).corrcoef()[0, 1].nan_to_num(0).item()


def brain_dice(moved: ScalarMaps, template: ScalarMaps) -> float:
    first, second = covered(moved), covered(template)
    return (2 * (first & second).sum() / (first.sum() + second.sum())).item()


def outlying(correlations: Sequence[float]) -> list[bool]:
    """Which are low, in themselves or beside the others."""
    median = np.median(correlations)
    deviation = 1.4826 * np.median(np.abs(median - np.asarray(correlations)))
    least = max(LEAST_CORRELATION, median - max(_DEVIATIONS * deviation, _LEAST_GAP))
    return [bool(correlation < least) for correlation in correlations]


@dataclass(frozen=True, eq=False)
class CommonGround:
    """What the scans on a template have in common."""

    mask: Tensor
    """The voxels that every scan covers, and whose mean FA is above `LEAST_FA`."""
    mean_fa: Tensor
    shares: list[float]
    """How much of the template's white matter each scan covers."""
    share: float
    """How much of it all of them do."""


def common_ground(
    fa: Tensor, brain: Tensor, scans: Iterable[tuple[Tensor, Tensor]]
) -> CommonGround:
    """From the template's maps, and each scan's FA and mask on the same grid (x, y, z)."""
    white = (fa > LEAST_FA) & (brain > 0.5)

    def share(mask: Tensor) -> float:
        return ((mask & white).sum() / white.sum().clamp_min(1)).item()

    everyone, total, count, shares = torch.ones_like(white), torch.zeros(()), torch.zeros(()), []
    for own_fa, mask in scans:
        everyone &= mask
        total, count = total + own_fa, count + mask
        shares.append(share(mask))
    mean_fa = total / count.clamp_min(1)
    return CommonGround(everyone & (mean_fa > LEAST_FA), mean_fa, shares, share(everyone))
