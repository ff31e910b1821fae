"""One measure's permutation test, and its maps and tables."""

from collections.abc import Callable, Mapping, Sequence
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.io.derivatives.group import GroupWriter
from bids_odfglow.io.files import replacing
from bids_odfglow.io.formats.findings import write_findings
from bids_odfglow.io.formats.images import read_header, read_mask
from bids_odfglow.io.formats.point_files import PointFiles, measure_files
from bids_odfglow.io.formats.warps import MNI_SPACE
from bids_odfglow.records.group import CORRECTIONS, Contrast, StatMap, Tested
from bids_odfglow.records.template import MANIFOLDS, CommonSpace, Measure
from bids_odfglow.stats.design import Permutations
from bids_odfglow.stats.multiplicity import ALPHA
from bids_odfglow.stats.overlap import findings
from bids_odfglow.stats.permutation import PermutationResult, Points, permutation_test
from bids_odfglow.steps.group.contrast import permutations_of
from bids_odfglow.steps.group.places import Atlas, write_clusters, write_regions

CHANCE_PERMUTATIONS = 500
"""How many of the permutations keep their p-maps, for IoU's chance level."""

PMaps = Mapping[str, Callable[[int], Tensor]]
"""For each correction, the p-map of a permutation."""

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
    mask, drawn = (
        read_mask(space.coverage.mask),
        permutations_of(contrast, permutations, seed),
    )
    points = measure_files(space, measure, [member.name for member in contrast.members])
    on_mask = Atlas.read(atlas, space.template, mask) if atlas else None
    keep = CHANCE_PERMUTATIONS if findings_folder else 1
    regions = on_mask.regions if on_mask else None
    outcome, p_maps = _test(points, MANIFOLDS[measure], mask, drawn, keep, regions, scratch, device)
    values = {"z": outcome.z[0], "effect": outcome.effect}
    values |= {correction: p_map(0) for correction, p_map in p_maps.items()}

    writer = GroupWriter(folder, mask, read_header(space.coverage.mask).affine)
    left_out = int((~outcome.usable).sum())
    common = {
        "Column": contrast.column,
        "Levels": contrast.levels,
        "Covariates": contrast.covariates,
        "Participants": len(contrast.members),
        "Relabellings": len(drawn),
        "Exact": drawn.exact,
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
        len(drawn),
        drawn.exact,
        left_out,
    )


def find_in_odfs(
    files: Sequence[Path],
    mask: Tensor,
    drawn: Permutations,
    findings_file: Path,
    scratch: Path,
    device: torch.device,
) -> Path:
    """Test further ODFs as the reference is tested, and keep only what IoU needs."""
    points, sphere = PointFiles(files), MANIFOLDS["reference"]
    tested = _test(points, sphere, mask, drawn, CHANCE_PERMUTATIONS, None, scratch, device)
    return _keep_findings(findings_file, *tested)


def _test(
    points: Points,
    manifold: Manifold,
    mask: Tensor,
    drawn: Permutations,
    keep: int,
    regions: Tensor | None,
    scratch: Path,
    device: torch.device,
) -> tuple[PermutationResult, PMaps]:
    from bids_odfglow.stats.tfce import enhance

    # A byte a voxel and permutation can be more than memory holds.
    heights = _bytes_on_disk(scratch / "heights", len(drawn), points.shape[0])
    outcome = permutation_test(
        points, drawn, manifold, keep=keep, regions=regions, heights=heights, device=device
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


def _keep_findings(path: Path, outcome: PermutationResult, p_maps: PMaps) -> Path:
    rows = range(len(outcome.p))
    return write_findings(path, {name: findings(map(each, rows)) for name, each in p_maps.items()})
