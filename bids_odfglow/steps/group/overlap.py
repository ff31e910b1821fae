"""The IoU of each measure's significant voxels with the reference's."""

from dataclasses import asdict
from pathlib import Path

from bids_odfglow.io.formats.images import read_mask
from bids_odfglow.io.formats.tables import write_tsv
from bids_odfglow.io.formats.warps import read_grid
from bids_odfglow.io.formats.working_files import read_findings
from bids_odfglow.records.group import CORRECTIONS, OverlapTables, Tested
from bids_odfglow.records.template import CommonSpace
from bids_odfglow.stats.multiplicity import ALPHA
from bids_odfglow.stats.overlap import THRESHOLDS, cubes, overlap
from bids_odfglow.steps.group.split_half import HalfFindings

_PATCH_FWHMS = 3
_LEAST_PATCH_VOXELS = 4


def tabulate_overlap(
    tested: tuple[Tested, ...],
    space: CommonSpace,
    seed: int,
    folder: Path,
    halves: HalfFindings | None = None,
) -> OverlapTables:
    """iou.tsv has a row a measure, and iou_curve.tsv one for each correction and threshold too."""
    files = {each.measure: each.findings for each in tested if each.findings}
    reference = files.pop("reference")
    pairs: dict[str, tuple[Path, Path]] = {
        measure: (path, reference) for measure, path in files.items()
    }
    if halves:
        pairs["split-half"] = (halves.first, halves.second)
    fwhm_voxels = space.smooth_fwhm / read_grid(space.coverage.mask).voxel_size
    side = max(round(_PATCH_FWHMS * fwhm_voxels), _LEAST_PATCH_VOXELS)
    patches = cubes(read_mask(space.coverage.mask), side)

    table, curve = [], []
    for measure, paths in pairs.items():
        ours, theirs = map(read_findings, paths)
        row: dict[str, object] = {"measure": measure}
        for correction in CORRECTIONS:
            for threshold in THRESHOLDS:
                found = overlap(ours[correction], theirs[correction], threshold, patches, seed)
                cells = {k: round(v, 4) for k, v in asdict(found).items()}
                where = {"measure": measure, "correction": correction, "threshold": threshold}
                curve.append(where | cells)
                if threshold == ALPHA:
                    suffix = "" if correction == "p" else f"_{correction}"
                    row |= {name + suffix: value for name, value in cells.items()}
        table.append(row)
    return OverlapTables(
        write_tsv(folder / "iou.tsv", table), write_tsv(folder / "iou_curve.tsv", curve)
    )
