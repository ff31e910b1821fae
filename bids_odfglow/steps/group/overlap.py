"""The IoU of each measure's significant voxels with the reference's."""

from pathlib import Path

from bids_odfglow.io.formats.images import read_mask
from bids_odfglow.io.formats.tables import write_tsv
from bids_odfglow.io.formats.warps import read_grid
from bids_odfglow.io.formats.working_files import read_findings
from bids_odfglow.records.group import OverlapTables, Tested
from bids_odfglow.records.template import CommonSpace
from bids_odfglow.stats.overlap import overlap_tables, patches_for
from bids_odfglow.steps.group.split_half import HalfFindings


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
    pairs = {measure: (path, reference) for measure, path in files.items()}
    if halves:
        pairs["split-half"] = (halves.first, halves.second)
    fwhm_voxels = space.smooth_fwhm / read_grid(space.coverage.mask).voxel_size
    patches = patches_for(read_mask(space.coverage.mask), fwhm_voxels)
    table, curve = [], []
    for measure, (ours, theirs) in pairs.items():
        summary, rows = overlap_tables(read_findings(ours), read_findings(theirs), patches, seed)
        table.append({"measure": measure} | summary)
        curve += [{"measure": measure} | row for row in rows]
    return OverlapTables(
        write_tsv(folder / "iou.tsv", table), write_tsv(folder / "iou_curve.tsv", curve)
    )
