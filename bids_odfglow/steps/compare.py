"""One measure's permutation test, and its maps and tables."""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.io.files import replacing
from bids_odfglow.io.findings import write_findings
from bids_odfglow.io.group_records import MANIFOLDS, CommonSpace, Measure
from bids_odfglow.io.group_results import CORRECTIONS, Contrast, GroupWriter, StatMap, Tested
from bids_odfglow.io.images import read_header, read_mask
from bids_odfglow.io.point_files import PointFiles, measure_files
from bids_odfglow.io.warps import MNI_SPACE
from bids_odfglow.stats.design import Relabellings
from bids_odfglow.stats.multiplicity import ALPHA
from bids_odfglow.stats.overlap import findings
from bids_odfglow.stats.permutation import Outcome, Points, permutation_test
from bids_odfglow.steps.contrast import relabellings_of
from bids_odfglow.steps.places import Atlas, write_clusters, write_regions

CHANCE_RELABELLINGS = 500
"""How many of the relabellings keep their p-maps, for IoU's chance level."""

PMaps = Mapping[str, Callable[[int], Tensor]]
"""For each correction, the p-map of a relabelling."""

_DESCRIPTIONS = {
    "z": "The pseudo-F on a normal scale. Large values mean a difference, in any direction.",
    "effect": "Cohen's d: the fitted difference over the residuals' RMS. Only FA's has a sign.",
    "p": "Uncorrected p-values.",
    "pfdr": "p-values corrected for the false discovery rate.",
    "pfwe": "p-values corrected for family-wise error by the maximum of z.",
    "ptfce": "p-values corrected for family-wise error by threshold-free cluster enhancement.",
}


def compare_groups(
    measure: Measure,
    space: CommonSpace,
    contrast: Contrast,
    permutations: int,
    seed: int,
    atlas: tuple[Path, ...],
    folder: Path,
    findings_folder: Path | None,
    scratch: Path,
    device: torch.device,
) -> Tested:
    """`findings_folder` is where to keep what IoU needs, if there will be an IoU."""
    mask, relabellings = (
        read_mask(space.coverage.mask),
        relabellings_of(contrast, permutations, seed),
    )
    points = measure_files(space, measure, [member.name for member in contrast.members])
    on_mask = Atlas.read(atlas, space.template, mask) if atlas else None
    keep = CHANCE_RELABELLINGS if findings_folder else 1
    regions = on_mask.regions if on_mask else None
    outcome, p_maps = _test(
        points, MANIFOLDS[measure], mask, relabellings, keep, regions, scratch, device
    )
    values = {"z": outcome.z[0], "effect": outcome.effect}
    values |= {correction: p_map(0) for correction, p_map in p_maps.items()}

    writer = GroupWriter(folder, mask, read_header(space.coverage.mask).affine)
    left_out = int((~outcome.usable).sum())
    common = {
        "Column": contrast.column,
        "Levels": contrast.levels,
        "Covariates": contrast.covariates,
        "Participants": len(contrast.members),
        "Relabellings": len(relabellings),
        "Exact": relabellings.exact,
        "RandomSeed": seed,
        "Space": MNI_SPACE if space.template.in_mni else "study",
        "VoxelsLeftOut": left_out,
        "SmoothingFWHM": space.smooth_fwhm,
    }

    def write(stat: str, voxels: Tensor) -> StatMap:
        name, is_p = f"desc-{measure}_stat-{stat}_statmap", stat in CORRECTIONS
        image = writer.write(name, voxels, float(is_p), Description=_DESCRIPTIONS[stat], **common)
        return StatMap(stat, image, int((voxels < ALPHA).sum()) if is_p else None)

    findings_file = findings_folder and findings_folder / f"{measure}.safetensors"
    regions_file = folder / f"desc-{measure}_regions.tsv"
    return Tested(
        measure,
        tuple(write(stat, voxels) for stat, voxels in values.items()),
        write_clusters(folder / f"desc-{measure}_clusters.tsv", values, writer, on_mask),
        write_regions(regions_file, outcome, on_mask) if on_mask else None,
        findings_file and _keep_findings(findings_file, outcome, p_maps),
        len(relabellings),
        relabellings.exact,
        left_out,
    )


def find_in_odfs(
    files: Sequence[Path],
    mask: Tensor,
    relabellings: Relabellings,
    findings_file: Path,
    scratch: Path,
    device: torch.device,
) -> Path:
    """Test further ODFs as the reference is tested, and keep only what IoU needs."""
    points, sphere = PointFiles(files), MANIFOLDS["reference"]
    tested = _test(points, sphere, mask, relabellings, CHANCE_RELABELLINGS, None, scratch, device)
    return _keep_findings(findings_file, *tested)


def _test(
    points: Points,
    manifold: Manifold,
    mask: Tensor,
    relabellings: Relabellings,
    keep: int,
    regions: Tensor | None,
    scratch: Path,
    device: torch.device,
) -> tuple[Outcome, PMaps]:
    from bids_odfglow.stats.tfce import enhance

    # A byte a voxel and relabelling can be more than memory holds.
    heights = _bytes_on_disk(scratch / "heights", len(relabellings), points.shape[0])
    outcome = permutation_test(
        points, relabellings, manifold, keep=keep, regions=regions, heights=heights, device=device
    )
    p_maps = outcome.p.__getitem__, outcome.pfdr, outcome.pfwe, enhance(heights, mask).p
    return outcome, dict(zip(CORRECTIONS, p_maps, strict=True))


def _bytes_on_disk(path: Path, rows: int, columns: int) -> Tensor:
    """The file is written out first: filling a sparse one on a full disk would kill the process."""
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(repeat(bytes(columns), rows))
    mapped = np.memmap(path, np.uint8, "r+", shape=(rows, columns))
    path.unlink()
    return torch.from_numpy(mapped)


def _keep_findings(path: Path, outcome: Outcome, p_maps: PMaps) -> Path:
    rows = range(len(outcome.p))
    return write_findings(path, {name: findings(map(each, rows)) for name, each in p_maps.items()})
