"""Tests of whole regions, and the clusters of a significant map."""

from dataclasses import dataclass

import torch
from scipy import ndimage
from torch import Tensor

from bids_odfglow.stats.multiplicity import false_discovery, tail_share
from bids_odfglow.stats.permutation import standardise


@dataclass(frozen=True, eq=False)
class RegionTests:
    """One value (regions,) of each. The corrections are over the regions."""

    z: Tensor
    p: Tensor
    pfdr: Tensor
    pfwe: Tensor


def region_tests(sums: Tensor) -> RegionTests:
    """Test sums of z (regions, permutations): Stouffer's combination, by permutation."""
    z = standardise(sums.clone())
    p = tail_share(z[:, :1], z)[:, 0]
    pfwe = tail_share(z[:, 0], z.amax(0)) if len(z) else p
    return RegionTests(z[:, 0], p, false_discovery(p), pfwe)


def clusters(significant: Tensor, mask: Tensor) -> list[Tensor]:
    """The indices of significant voxels (mask voxels,) that share faces, largest cluster first."""
    volume = torch.zeros_like(mask)
    volume[mask] = significant
    labels = torch.from_numpy(ndimage.label(volume.numpy())[0])[mask]
    members = labels.argsort(stable=True).split(labels.bincount().tolist())
    return sorted(members[1:], key=len, reverse=True)
