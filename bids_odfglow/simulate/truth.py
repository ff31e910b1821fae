"""A group test's findings beside a difference whose place is known."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from bids_odfglow.io.formats.images import read_header, read_image

SPREAD_VOXELS = 3
"""How far interpolation and the default smoothing carry a real difference."""


def truth_on_template(out: Path, masks: Mapping[str, Path]) -> Tensor:
    """Where the warps put most of the masks, each of which lies on the grid of the scan named."""
    moved = []
    for scan, path in masks.items():
        (warp,) = (out / "group" / "template" / "scans").glob(f"{scan}_*to-template*xfm.nii.gz")
        to_voxels = np.linalg.inv(read_header(path).affine)
        voxels = read_image(warp).numpy() @ to_voxels[:3, :3].T + to_voxels[:3, 3]
        mask = read_image(path)[..., 0].numpy()
        moved.append(ndimage.map_coordinates(mask, np.moveaxis(voxels, -1, 0), order=1))
    return torch.from_numpy(np.mean(moved, axis=0) > 0.5)


def far_from(truth: Tensor) -> Tensor:
    """The voxels that the difference cannot have spread to."""
    return torch.from_numpy(ndimage.distance_transform_edt(~truth.numpy()) > SPREAD_VOXELS)
