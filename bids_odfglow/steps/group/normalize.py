"""From a scan's tensors and ODFs to points in the template's analysis mask."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.registration.resampling import Resampler
from bids_odfglow.diffusion.tensor import by_blocks, fractional_anisotropy
from bids_odfglow.geometry.fields import smooth
from bids_odfglow.geometry.odf import (
    ROOT_SPHERE,
    analytic_amplitudes,
    root_of_amplitudes,
    root_of_odf,
)
from bids_odfglow.io.files import replacing
from bids_odfglow.io.formats.images import read_header, read_image, read_mask, read_voxels
from bids_odfglow.io.formats.warps import read_grid
from bids_odfglow.records.scans import Fits, Image
from bids_odfglow.records.template import (
    MANIFOLDS,
    CommonSpace,
    Coverage,
    Measure,
    Normalized,
    Registered,
    Template,
)

DEFAULT_FWHM_VOXELS = 2


@dataclass(frozen=True, eq=False)
class Normalizer:
    """Takes the values (voxels, ...) of a scan's brain mask to points in the analysis mask."""

    resampler: Resampler
    mask: Tensor
    fwhm: list[float]
    """In voxels along each axis."""

    @classmethod
    def of(
        cls,
        fits: Fits,
        registered: Registered,
        coverage: Coverage,
        smooth_fwhm: float | None,
        device: torch.device,
    ) -> Self:
        mask, grid = read_mask(coverage.mask).to(device), read_grid(coverage.mask)
        resampler = Resampler.of_deformation(
            read_image(registered.warp).to(device),
            grid.affine,
            mask,
            read_header(fits.scan.mask).affine,
            read_mask(fits.scan.mask).to(device),
        )
        return cls(resampler, mask, (_fwhm(smooth_fwhm, coverage) / grid.spacing).tolist())

    def odf_points(self, odfs: Tensor) -> Tensor:
        return self._root_points(by_blocks(root_of_odf, odfs))

    def analytic_points(self, tensors: Tensor) -> Tensor:
        """The ODF is that of the scan's own tensor, and is then moved as any other."""
        return self._root_points(by_blocks(_analytic_root, tensors))

    def tensor_points(self, tensors: Tensor) -> Tensor:
        return smooth(MANIFOLDS["tensor"], self.resampler.tensors(tensors), self.mask, self.fwhm)

    def fa_points(self, tensors: Tensor) -> Tensor:
        fa = self.resampler.scalars(fractional_anisotropy(tensors)[:, None])
        return smooth(MANIFOLDS["fa"], fa, self.mask, self.fwhm)

    def _root_points(self, roots: Tensor) -> Tensor:
        return smooth(ROOT_SPHERE, self.resampler.roots(roots), self.mask, self.fwhm)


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
    normalizer = Normalizer.of(fits, registered, coverage, smooth_fwhm, device)

    def read(image: Image) -> Tensor:
        return read_voxels(image.path, normalizer.resampler.scan_mask.cpu()).to(device)

    def write(measure: Measure, points: Tensor) -> Path:
        path = folder / f"{fits.scan.name}_{measure}.npy"
        with replacing(path) as partial:
            np.save(partial, points.contiguous().cpu().numpy())
        return path

    def write_odf(measure: Measure, image: Image | None) -> Path | None:
        return None if image is None else write(measure, normalizer.odf_points(read(image)))

    tensors = read(fits.short_tensor)
    return Normalized(
        fits.scan.name,
        reference=write_odf("reference", fits.reference),
        generated=write_odf("generated", generated),
        analytic=write("analytic", normalizer.analytic_points(tensors)),
        tensor=write("tensor", normalizer.tensor_points(tensors)),
        fa=write("fa", normalizer.fa_points(tensors)),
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
    return root_of_amplitudes(analytic_amplitudes(tensors))


def _fwhm(chosen: float | None, coverage: Coverage) -> float:
    """In mm."""
    voxel_size = round(read_grid(coverage.mask).voxel_size, 2)
    return DEFAULT_FWHM_VOXELS * voxel_size if chosen is None else chosen
