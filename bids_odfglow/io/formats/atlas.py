"""An atlas: a label image in MNI152 space, and the table of its names."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.registration.grids import transformed
from bids_odfglow.errors import InputError
from bids_odfglow.io.formats.images import read_header, read_image
from bids_odfglow.io.formats.region_names import read_region_names
from bids_odfglow.io.formats.warps import read_grid
from bids_odfglow.records.template import Template

_MOST_REGIONS = 2000
_LEAST_INSIDE = 0.5
"""The share of an atlas's labelled voxels that any atlas in MNI152 space has within this box."""
_MNI_BOX = ((-80.0, -115.0, -80.0), (80.0, 80.0, 90.0))
_ROUNDING = 0.01
"""Labels stored with a scale factor come back a little off."""


@dataclass(frozen=True, eq=False)
class Atlas:
    """The labels that occur in the analysis mask."""

    labels: Tensor
    """(regions,), where 0 is the background."""
    regions: Tensor
    """(mask voxels,): indices into `labels`."""
    names: Mapping[int, str]

    @classmethod
    def read(cls, files: tuple[Path, ...], template: Template, mask: Tensor) -> Self:
        """`files` are a label image and, optionally, its table of names."""
        labels, regions = labels_on_template(files[0], template)[mask].unique(return_inverse=True)
        if not labels.any():
            raise InputError(files[0], "labels no voxel of the analysis mask")
        return cls(labels, regions, read_region_names(files[1]) if files[1:] else {})

    def name(self, region: int) -> str | None:
        label = int(self.labels[region])
        return self.names.get(label, str(label)) if label else None


def check_atlas(files: tuple[Path, ...]) -> None:
    """Refuse now what would otherwise fail after all the work."""
    if (count := len(read_labels(files[0]).unique()) - 1) > _MOST_REGIONS:
        raise InputError(files[0], f"has {count} labels, and the limit is {_MOST_REGIONS}")
    for table in files[1:]:
        read_region_names(table)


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
