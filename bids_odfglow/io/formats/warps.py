"""Deformation fields, and the anatomies that are registered: a scan's, a template's, MNI152's."""

from importlib.resources import as_file, files
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool3d

from bids_odfglow.diffusion.grids import Grid
from bids_odfglow.diffusion.registration.anatomy import ScalarMaps
from bids_odfglow.diffusion.registration.resampling import Resampler
from bids_odfglow.errors import blaming
from bids_odfglow.io.formats.images import (
    read_header,
    read_image,
    read_mask,
    read_voxels,
    write_image,
)
from bids_odfglow.records.scans import Fits
from bids_odfglow.records.template import Template

MNI_SPACE = "MNI152NLin2009aSym"

_MNI_STEP = 3


def read_grid(path: Path) -> Grid:
    header = read_header(path)
    return Grid(header.shape, header.affine)


def write_deformation(path: Path, positions: Tensor, grid: Grid) -> Path:
    """Write where each voxel of the grid lies in the other image (3, x, y, z), in mm.

    This is what `mrtransform -warp` takes.
    """
    return write_image(path, positions.movedim(0, -1), grid.affine)


def read_resampler(warp: Path, mask: Tensor, source_mask: Path) -> Resampler:
    """From the voxels of the image `source_mask` to those of `mask`, on the warp's grid."""
    deformation, affine = read_image(warp).to(mask.device), read_header(warp).affine
    source = read_header(source_mask).affine, read_mask(source_mask).to(mask.device)
    return Resampler.of_deformation(deformation, affine, mask, *source)


def scan_anatomy(fits: Fits, device: torch.device) -> ScalarMaps:
    """Of the short scan alone, so that registration cannot leak the reference to other measures."""
    mask, path = read_mask(fits.scan.mask), fits.short_tensor.path
    tensors = read_voxels(path, mask).to(device)
    with blaming(fits.scan.mask):
        return ScalarMaps.of_tensors(tensors, mask.to(device), read_header(path).affine)


def template_anatomy(template: Template, device: torch.device) -> ScalarMaps:
    fa, md, brain = (
        read_image(path)[..., 0].contiguous().to(device)
        for path in (template.fa, template.md, template.brain)
    )
    return ScalarMaps(read_grid(template.fa), fa, md, brain, torch.ones_like(fa))


def mni_anatomy(device: torch.device) -> ScalarMaps:
    """From the tissue maps that nilearn ships (Fonov et al. 2009), at 3 mm."""

    def read(kind: str) -> tuple[Tensor, Grid]:
        # Importing nilearn.datasets for these three files would take longer than registration.
        name = f"datasets/data/mni_icbm152_{kind}_tal_nlin_sym_09a_converted.nii.gz"
        with as_file(files("nilearn").joinpath(name)) as path:
            values = read_image(path)[..., 0]
            return values / values.max(), read_grid(path)

    (grey, _), (white, _), (t1, grid) = map(read, ("gm", "wm", "t1"))
    maps = avg_pool3d(torch.stack([grey, white, (t1 > 0).float()]), _MNI_STEP).to(device)
    step = np.diag([*[float(_MNI_STEP)] * 3, 1.0])
    step[:3, 3] = (_MNI_STEP - 1) / 2
    return ScalarMaps.of_tissues(maps[0], maps[1], maps[2], grid.affine @ step)
