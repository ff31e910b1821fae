"""From a cohort's short tensors to its template, each scan's warp, and the analysis mask."""

from functools import partial
from pathlib import Path

import torch

from bids_odfglow.diffusion.registration import quality
from bids_odfglow.diffusion.registration.nonlinear import register
from bids_odfglow.diffusion.registration.template import build_template
from bids_odfglow.errors import DataError
from bids_odfglow.io.formats.images import read_header, read_image, read_mask, write_image
from bids_odfglow.io.formats.tables import write_tsv
from bids_odfglow.io.formats.warps import (
    mni_anatomy,
    read_grid,
    scan_anatomy,
    template_anatomy,
    write_deformation,
)
from bids_odfglow.records.scans import Fits
from bids_odfglow.records.template import Coverage, Registered, Template

_SCANS = "scans"
_LEAST_COVERAGE = 0.8
"""The share of the template's white matter below which the user hears what the mask lost."""


def make_template(
    fits: tuple[Fits, ...], sloppy: bool, folder: Path, device: torch.device
) -> Template:
    ordered = sorted(fits, key=lambda each: str(each.scan.name))
    scans = [partial(scan_anatomy, each, device) for each in ordered]
    study = build_template(scans, mni_anatomy(device), sloppy=sloppy)
    anatomy, affine = study.anatomy, study.anatomy.grid.affine
    note = (
        f"The template aligns poorly with MNI152 (correlation {study.correlation:.2f}). Its "
        "coordinates are those of the cohort's mean position in the scanner, and no atlas applies."
    )
    return Template(
        write_image(folder / "desc-template_fa.nii.gz", anatomy.fa, affine),
        write_image(folder / "desc-template_md.nii.gz", anatomy.md, affine),
        write_image(folder / "desc-brain_probseg.nii.gz", anatomy.brain, affine),
        study.in_standard_space,
        study.correlation,
        () if study.in_standard_space else (note,),
    )


def register_scan(
    fits: Fits, template: Template, sloppy: bool, folder: Path, device: torch.device
) -> Registered:
    scan, fixed = scan_anatomy(fits, device), template_anatomy(template, device)
    warp = register(scan, fixed, sloppy=sloppy)
    positions = warp.forward(fixed.grid.positions(device))
    moved = scan.resampled(fixed.grid, positions)
    covered, native = quality.covered(moved), read_grid(fits.scan.mask)

    def file(ending: str) -> Path:
        return folder / _SCANS / f"{fits.scan.name}_{ending}.nii.gz"

    inverse = warp.inverse(native.positions(device))
    return Registered(
        fits.scan.name,
        write_deformation(file("from-dwi_to-template_mode-image_xfm"), positions, fixed.grid),
        write_deformation(file("from-template_to-dwi_mode-image_xfm"), inverse, native),
        write_image(file("space-template_fa"), moved.fa * covered, fixed.grid.affine),
        write_image(file("space-template_mask"), covered, fixed.grid.affine),
        quality.fa_correlation(moved, fixed),
        quality.brain_dice(moved, fixed),
    )


def find_coverage(template: Template, registered: tuple[Registered, ...], folder: Path) -> Coverage:
    """The analysis mask, and the table of how well each scan was registered."""
    scans = sorted(registered, key=lambda scan: str(scan.name))
    fa, brain = (read_image(path)[..., 0] for path in (template.fa, template.brain))
    moved = ((read_image(scan.fa)[..., 0], read_mask(scan.covered)) for scan in scans)
    common = quality.common_ground(fa, brain, moved)
    shares = common.shares
    least = f"{scans[shares.index(min(shares))].name} covers the least, {min(shares):.0%}"
    if not common.mask.any():
        raise DataError(
            f"no voxel with mean FA above {quality.LEAST_FA} is covered by every scan ({least}); "
            "check the brain masks, or leave scans out with --exclude"
        )

    odd = quality.outlying([scan.correlation for scan in scans])
    outliers = tuple(scan.name for scan, flagged in zip(scans, odd, strict=True) if flagged)
    notes = []
    if outliers:
        notes.append(
            f"Registration is poor for {', '.join(map(str, outliers))}. They are still in the "
            "analysis: look at their images, and consider --exclude."
        )
    if (kept := common.share) < _LEAST_COVERAGE:
        notes.append(f"Only {kept:.0%} of the template's white matter is in every scan; {least}.")
    rows = [
        {
            "participant_id": f"sub-{scan.name.participant}",
            "scan": str(scan.name),
            "fa_correlation": scan.correlation,
            "brain_dice": scan.dice,
            "coverage": share,
            "outlier": str(flagged).lower(),
        }
        for scan, share, flagged in zip(scans, shares, odd, strict=True)
    ]
    affine = read_header(template.fa).affine
    return Coverage(
        write_image(folder / "desc-analysis_mask.nii.gz", common.mask, affine),
        write_image(folder / "desc-mean_fa.nii.gz", common.mean_fa, affine),
        write_tsv(folder / "registration.tsv", rows),
        outliers,
        tuple(notes),
    )
