"""One measure's permutation test, and its maps and tables."""

from collections.abc import Callable, Mapping
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.io.derivatives.group import GroupWriter
from bids_odfglow.io.files import replacing
from bids_odfglow.io.formats.atlas import Atlas
from bids_odfglow.io.formats.images import read_header, read_mask
from bids_odfglow.io.formats.tables import write_tsv
from bids_odfglow.io.formats.warps import MNI_SPACE
from bids_odfglow.io.formats.working_files import (
    measure_files,
    read_permutations,
    write_findings,
)
from bids_odfglow.io.gpus import occupying
from bids_odfglow.records.group import CORRECTIONS, Contrast, StatMap, Tested
from bids_odfglow.records.measures import MEASURES
from bids_odfglow.records.template import CommonSpace
from bids_odfglow.stats.design import Permutations
from bids_odfglow.stats.multiplicity import ALPHA
from bids_odfglow.stats.overlap import findings
from bids_odfglow.stats.permutation import PermutationResult, Points, permutation_test
from bids_odfglow.stats.regions import clusters, region_tests

CHANCE_PERMUTATIONS = 500
"""How many of the permutations keep their p-maps, for IoU's chance level."""

PMaps = Mapping[str, Callable[[int], Tensor]]
"""For each correction, the p-map of a permutation."""

_CLUSTER_COLUMNS = (
    *("correction", "cluster", "voxels", "volume_mm3", "x", "y", "z"),
    *("peak_z", "p", "mean_effect", "region"),
)
_DESCRIPTIONS = {
    "z": "The pseudo-F on a normal scale. Large values mean a difference, in any direction.",
    "effect": "Cohen's d: the fitted difference over the residuals' RMS. Only FA's has a sign.",
    "p": "Uncorrected p-values.",
    "pfdr": "p-values corrected for the false discovery rate.",
    "pfwe": "p-values corrected for family-wise error by the maximum of z.",
    "ptfce": "p-values corrected for family-wise error by threshold-free cluster enhancement.",
}


def compare_groups(
    measure: str,
    space: CommonSpace,
    contrast: Contrast,
    seed: int,
    atlas: tuple[Path, ...],
    folder: Path,
    findings_folder: Path | None,
    work: Path,
    scratch: Path,
    device: torch.device,
) -> Tested:
    """`findings_folder` is where to keep what IoU needs, if there will be an IoU."""
    mask, drawn = read_mask(space.coverage.mask), read_permutations(work, contrast)
    points = measure_files(space, measure, [member.name for member in contrast.members])
    on_mask = Atlas.read(atlas, space.template, mask) if atlas else None
    keep = CHANCE_PERMUTATIONS if findings_folder else 1
    manifold = MEASURES[measure].kind.manifold
    regions = on_mask.regions if on_mask else None
    result, p_maps = corrected_test(points, manifold, mask, drawn, keep, regions, scratch, device)
    values = {"z": result.z[0], "effect": result.effect}
    values |= {correction: p_map(0) for correction, p_map in p_maps.items()}

    writer = GroupWriter(folder, mask, read_header(space.coverage.mask).affine)
    left_out = int((~result.usable).sum())
    common = {
        "Column": contrast.column,
        "Levels": contrast.levels,
        "Covariates": contrast.covariates,
        "Participants": len(contrast.members),
        "Permutations": len(drawn),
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
        _write_clusters(folder / f"desc-{measure}_clusters.tsv", values, writer, on_mask),
        _write_regions(regions_file, result, on_mask) if on_mask else None,
        findings_file and keep_findings(findings_file, result, p_maps),
        len(drawn),
        drawn.exact,
        left_out,
    )


def corrected_test(
    points: Points,
    manifold: Manifold,
    mask: Tensor,
    drawn: Permutations,
    keep: int,
    regions: Tensor | None,
    scratch: Path,
    device: torch.device,
) -> tuple[PermutationResult, PMaps]:
    """The test under every correction. The first `keep` permutations get p-maps."""
    from bids_odfglow.stats.tfce import enhance

    # A byte a voxel and permutation can be more than memory holds.
    heights = _bytes_on_disk(scratch / "heights", len(drawn), points.shape[0])
    with occupying(device) as card:
        result = permutation_test(
            points, drawn, manifold, keep=keep, regions=regions, heights=heights, device=card
        )
    p_maps = result.p.__getitem__, result.pfdr, result.pfwe, enhance(heights, mask).p
    return result, dict(zip(CORRECTIONS, p_maps, strict=True))


def _bytes_on_disk(path: Path, rows: int, columns: int) -> Tensor:
    """The file is written out first: filling a sparse one on a full disk would kill the process."""
    with replacing(path) as partial, partial.open("wb") as file:
        file.writelines(repeat(bytes(columns), rows))
    mapped = np.memmap(path, np.uint8, "r+", shape=(rows, columns))
    path.unlink()
    return torch.from_numpy(mapped)


def keep_findings(path: Path, result: PermutationResult, p_maps: PMaps) -> Path:
    rows = range(len(result.p))
    return write_findings(path, {name: findings(map(each, rows)) for name, each in p_maps.items()})


def _write_clusters(
    path: Path, maps: Mapping[str, Tensor], grid: GroupWriter, atlas: Atlas | None
) -> Path:
    """The clusters that survive each family-wise correction, with their peaks in millimetres."""
    affine, rows = torch.from_numpy(grid.affine), []
    positions = grid.mask.nonzero().double() @ affine[:3, :3].T + affine[:3, 3]
    voxel_volume = float(affine[:3, :3].det().abs())
    for correction in ("ptfce", "pfwe"):
        for number, voxels in enumerate(clusters(maps[correction] < ALPHA, grid.mask), 1):
            peak = voxels[maps["z"][voxels].argmax()]
            sizes = len(voxels), round(len(voxels) * voxel_volume, 1)
            place = [round(mm, 1) for mm in positions[peak].tolist()]
            numbers = maps["z"][peak], maps[correction][peak], maps["effect"][voxels].mean()
            region = atlas.name(int(atlas.regions[peak])) if atlas else None
            cells = (correction, number, *sizes, *place, *map(_shown, numbers), region)
            rows.append(dict(zip(_CLUSTER_COLUMNS, cells, strict=True)))
    return write_tsv(path, rows, _CLUSTER_COLUMNS)


def _write_regions(path: Path, result: PermutationResult, atlas: Atlas) -> Path:
    """A test of each labelled region that has a usable voxel."""
    sizes = atlas.regions[result.usable].bincount(minlength=len(atlas.labels))
    chosen = ((atlas.labels > 0) & (sizes > 0)).nonzero()[:, 0]
    effects = atlas.regions.bincount(result.effect) / sizes
    numbers = {**vars(region_tests(result.region_sums[chosen])), "mean_effect": effects[chosen]}
    rows = (
        {
            "index": int(atlas.labels[region]),
            "name": atlas.name(region),
            "voxels": int(sizes[region]),
        }
        | {name: _shown(values[row]) for name, values in numbers.items()}
        for row, region in enumerate(chosen.tolist())
    )
    return write_tsv(path, rows, ("index", "name", "voxels", *numbers))


def _shown(value: Tensor) -> float:
    """Five digits keep any p-value on its own side of a threshold."""
    return float(f"{float(value):.5g}")
