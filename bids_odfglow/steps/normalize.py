"""From a scan's tensors and ODFs to points in the template's analysis mask."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.registration.resampling import Resampler
from bids_odfglow.diffusion.tensor import by_blocks, fractional_anisotropy
from bids_odfglow.geometry.fields import smooth
from bids_odfglow.geometry.odf import amplitudes_of_tensor, root_of_amplitudes, root_of_odf
from bids_odfglow.io.files import replacing
from bids_odfglow.io.group_records import (
    MANIFOLDS,
    CommonSpace,
    Coverage,
    Measure,
    Normalized,
    Registered,
    Template,
)
from bids_odfglow.io.images import read_header, read_image, read_mask, read_voxels
from bids_odfglow.io.records import Fits, Image
from bids_odfglow.io.warps import read_grid

DEFAULT_FWHM_VOXELS = 2


def normalize_scan(
    fits: Fits,
    generated: Image | None,
    registered: Registered,
    coverage: Coverage,
    smooth_fwhm: float | None,
    folder: Path,
    device: torch.device,
) -> Normalized:
    """Move every measure by the same warp, and smooth it within the analysis mask."""
    scan_mask, mask = read_mask(fits.scan.mask), read_mask(coverage.mask).to(device)
    grid = read_grid(coverage.mask)
    fwhm = (_fwhm(smooth_fwhm, coverage) / grid.spacing).tolist()
    resampler = Resampler.of_deformation(
        read_image(registered.warp).to(device),
        grid.affine,
        mask,
        read_header(fits.scan.mask).affine,
        scan_mask.to(device),
    )

    def read(image: Image) -> Tensor:
        return read_voxels(image.path, scan_mask).to(device)

    def write(measure: Measure, points: Tensor) -> Path:
        path = folder / f"{fits.scan.name}_{measure}.npy"
        with replacing(path) as partial:
            np.save(partial, smooth(MANIFOLDS[measure], points, mask, fwhm).cpu().numpy())
        return path

    def write_odf(measure: Measure, image: Image | None) -> Path | None:
        return image and write(measure, resampler.roots(by_blocks(root_of_odf, read(image))))

    tensors = read(fits.short_tensor)
    return Normalized(
        fits.scan.name,
        reference=write_odf("reference", fits.reference),
        generated=write_odf("generated", generated),
        analytic=write("analytic", resampler.roots(by_blocks(_analytic_root, tensors))),
        tensor=write("tensor", resampler.tensors(tensors)),
        fa=write("fa", resampler.scalars(fractional_anisotropy(tensors)[:, None])),
    )


def gather_space(
    template: Template,
    coverage: Coverage,
    registered: tuple[Registered, ...],
    normalized: tuple[Normalized, ...],
    smooth_fwhm: float | None,
) -> CommonSpace:
    return CommonSpace(
        template,
        coverage,
        tuple(sorted(registered, key=lambda scan: str(scan.name))),
        tuple(sorted(normalized, key=lambda scan: str(scan.name))),
        _fwhm(smooth_fwhm, coverage),
    )


def _analytic_root(tensors: Tensor) -> Tensor:
    return root_of_amplitudes(amplitudes_of_tensor(tensors))


def _fwhm(chosen: float | None, coverage: Coverage) -> float:
    """In mm."""
    voxel_size = round(read_grid(coverage.mask).voxel_size, 2)
    return DEFAULT_FWHM_VOXELS * voxel_size if chosen is None else chosen
