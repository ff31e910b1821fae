"""The measures' p-maps, on the cohort's mean FA."""

import re
import warnings
from collections.abc import Callable

import nibabel as nib
import numpy as np
import torch
from torch import Tensor

from bids_odfglow.io.formats.images import read_header, read_image, read_mask
from bids_odfglow.records.group import GroupResult
from bids_odfglow.reports.slices import Picture, Scale, Slicer, grey, plane
from bids_odfglow.stats.multiplicity import ALPHA

SIGNIFICANCE = Scale("autumn", 1.3, 4)
"""Of -log10 p."""
AGREEMENT = {
    "both": (255, 235, 110),
    "reference only": (40, 150, 255),
    "measure only": (240, 80, 40),
}

_WHITE_FA = 0.9
_VIEWER_VOXELS = 110


class StatMaps:
    """All pictures cut through the voxel where the first measure differs most."""

    def __init__(self, test: GroupResult) -> None:
        self._tested = {str(each.measure): each for each in test.tested}
        self._affine, self._fa = (
            read_header(test.mask).affine,
            read_image(test.space.coverage.mean_fa),
        )
        mask = read_mask(test.mask)
        self.voxels = int(mask.sum())
        self._slicer = slicer = Slicer.of(mask, self._affine, margin_mm=12)
        self._background = slicer.view(self._fa[..., 0])
        z = slicer.view(read_image(test.tested[0].map("z").image.path)[..., 0])
        inside = slicer.rows >= 0
        peak = inside.nonzero()[z[inside].argmax()].tolist()
        self._cuts, self._peak_mm = slicer.cuts(5, peak), (slicer.affine @ [*peak, 1])[:3].tolist()

    def p_maps(self, correction: str) -> dict[str, list[Picture]]:
        return {
            measure: self._overlay(p, p < ALPHA, lambda x: SIGNIFICANCE.colours(-x.log10()))
            for measure in self._tested
            for p in [self._p(measure, correction)]
        }

    def agreement(self, correction: str) -> dict[str, list[Picture]]:
        """Where each measure and the reference are both significant, and where only one is."""
        reference = self._p("reference", correction) < ALPHA
        both, missed, added = AGREEMENT.values()
        colours = torch.tensor([(0, 0, 0), missed, added, both]) / 255
        return {
            measure: self._overlay(kinds, kinds > 0, lambda kind: colours[kind])
            for measure in self._tested
            if measure != "reference"
            for kinds in [reference + 2 * (self._p(measure, correction) < ALPHA)]
        }

    def viewers(self) -> dict[str, str]:
        """Nilearn's viewer, as a page, for each measure with an uncorrected p below 0.05."""
        from nilearn.plotting import view_img

        pages = {}
        for measure, tested in self._tested.items():
            if not tested.map("p").significant:
                continue
            p = read_image(tested.map("p").image.path)[..., 0]
            shown, fa = self._fine(-p.log10() * (p < ALPHA)), self._fine(self._fa[..., 0])
            with warnings.catch_warnings(action="ignore"):
                view = view_img(
                    *(shown, fa, self._peak_mm),
                    threshold=SIGNIFICANCE.low,
                    vmin=0,
                    vmax=SIGNIFICANCE.high,
                    cmap=SIGNIFICANCE.colormap,
                    symmetric_cmap=False,
                    black_bg=True,
                    dim=0,
                    resampling_interpolation="nearest",
                )
            # Nilearn's page has random ids, and an icon that it fetches from the web.
            page = re.sub(r"(?<=-)[0-9a-f]{32}\b", measure, view.get_standalone())
            pages[measure] = re.sub(r'<link rel="icon"[^>]*>', "", page)
        return pages

    def _fine(self, values: Tensor) -> nib.Nifti1Image:
        """Coarse voxels split into smaller ones, since the viewer's cross hides a voxel's width."""
        parts = max(1, _VIEWER_VOXELS // max(values.shape))
        split = np.diag([1 / parts] * 3 + [1])
        split[:3, 3] = (1 / parts - 1) / 2
        fine = np.kron(values.numpy(), np.ones((parts,) * 3, np.float32))
        return nib.Nifti1Image(fine, self._affine @ split)

    def _p(self, measure: str, correction: str) -> Tensor:
        return self._slicer.view(
            read_image(self._tested[measure].map(correction).image.path)[..., 0]
        )

    def _overlay(
        self, values: Tensor, shown: Tensor, paint: Callable[[Tensor], Tensor]
    ) -> list[Picture]:
        pictures = []
        for cut in self._cuts:
            colours, where = grey(plane(self._background, cut), _WHITE_FA), plane(shown, cut)
            colours[where] = paint(plane(values, cut)[where])
            pictures.append(self._slicer.picture(colours, cut))
        return pictures
