"""From a scan's tensors and ODFs to points in the template's analysis mask."""

from pathlib import Path

import torch
from torch import Tensor

from bids_odfglow.diffusion.tensor import by_blocks
from bids_odfglow.geometry.fields import smooth
from bids_odfglow.io.formats.images import read_mask, read_voxels
from bids_odfglow.io.formats.warps import read_grid, read_resampler
from bids_odfglow.io.formats.working_files import write_points
from bids_odfglow.records.measures import MEASURES, Measure
from bids_odfglow.records.scans import Fits, Generated
from bids_odfglow.records.template import CommonSpace, Coverage, Normalized, Registered, Template

DEFAULT_FWHM_VOXELS = 2


class Normalizer:
    """Takes the values (voxels, ...) of a scan's brain mask to points in the analysis mask."""

    def __init__(
        self,
        fits: Fits,
        registered: Registered,
        coverage: Coverage,
        fwhm: float | None,
        device: torch.device,
    ) -> None:
        self._mask = read_mask(coverage.mask).to(device)
        self._resampler = read_resampler(registered.warp, self._mask, fits.scan.mask)
        self._fwhm_voxels = (_fwhm(fwhm, coverage) / read_grid(coverage.mask).spacing).tolist()

    def points(self, measure: Measure, values: Tensor) -> Tensor:
        moved = measure.kind.resample(self._resampler, by_blocks(measure.convert, values))
        return smooth(measure.kind.manifold, moved, self._mask, self._fwhm_voxels)


def normalize_scan(
    fits: Fits,
    generated: Generated | None,
    registered: Registered,
    coverage: Coverage,
    smooth_fwhm: float | None,
    folder: Path,
    device: torch.device,
) -> Normalized:
    """Move every measure by the same warp, and smooth it within the analysis mask."""
    normalizer = Normalizer(fits, registered, coverage, smooth_fwhm, device)
    brain, files = read_mask(fits.scan.mask), {}
    for name, measure in MEASURES.items():
        if image := measure.source(fits, generated):
            points = normalizer.points(measure, read_voxels(image.path, brain).to(device))
            files[name] = write_points(folder / f"{fits.scan.name}_{name}.npy", points)
    return Normalized(fits.scan.name, files)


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


def _fwhm(chosen: float | None, coverage: Coverage) -> float:
    """In mm."""
    voxel_size = round(read_grid(coverage.mask).voxel_size, 2)
    return DEFAULT_FWHM_VOXELS * voxel_size if chosen is None else chosen
