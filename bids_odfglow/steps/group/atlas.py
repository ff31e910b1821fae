"""A label image in MNI152 space, on the template's grid."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.registration.grids import transformed
from bids_odfglow.errors import InputError
from bids_odfglow.io.formats.images import read_header, read_image
from bids_odfglow.io.formats.warps import read_grid
from bids_odfglow.records.template import Template

_LEAST_INSIDE = 0.5
"""The share of an atlas's labelled voxels that any atlas in MNI152 space has within this box."""
_MNI_BOX = ((-80.0, -115.0, -80.0), (80.0, 80.0, 90.0))
_ROUNDING = 0.01
"""Labels stored with a scale factor come back a little off."""


def read_labels(atlas: Path) -> Tensor:
    """An atlas's labels (x, y, z) on its own grid. 0 is the background, and so is NaN."""
    header = read_header(atlas)
    if header.volumes > 1:
        raise InputError(atlas, f"has {header.volumes} volumes; give one volume of integer labels")
    values = read_image(atlas)[..., 0].nan_to_num(0.0, -1.0, -1.0)
    labels = values.round().long()
    if (values - labels).abs().max() > _ROUNDING or labels.min() < 0:
        raise InputError(
            atlas, "holds fractions or negative values; labels are whole numbers, 0 for none"
        )
    if not labels.any():
        raise InputError(atlas, "has no label other than 0")
    positions = transformed(header.affine, labels.nonzero().T.float()).T
    low, high = torch.tensor(_MNI_BOX)
    if ((low < positions) & (positions < high)).all(1).float().mean() < _LEAST_INSIDE:
        raise InputError(atlas, "lies mostly outside MNI152's brain; check its affine")
    return labels


def labels_on_template(atlas: Path, template: Template) -> Tensor:
    """The label (x, y, z) at the centre of each template voxel."""
    labels = read_labels(atlas)
    if not template.in_mni:
        raise InputError(
            atlas,
            "cannot be used, as the cohort's template aligns poorly with MNI152 "
            f"(correlation {template.mni_correlation:.2f}); leave out --atlas",
        )
    positions = read_grid(template.fa).positions(labels.device)
    # Breaking ties in scanner space gives the same labels however the atlas is stored.
    nudged = positions.double() + 1e-3
    voxels = transformed(np.linalg.inv(read_header(atlas).affine), nudged).round().long()
    last = torch.tensor(labels.shape).view(3, 1, 1, 1) - 1
    within = voxels.clamp_min(0).minimum(last)
    return labels[within.unbind()] * (within == voxels).all(0)
