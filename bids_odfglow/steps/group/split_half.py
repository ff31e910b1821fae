"""The reference's agreement with itself: each scan split in two, and each half tested."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from bids_odfglow.diffusion.gradients import GradientTable, Indices
from bids_odfglow.diffusion.odf import ORDER, fit_reference
from bids_odfglow.geometry.harmonics import harmonic_count
from bids_odfglow.io.files import replacing
from bids_odfglow.io.formats.gradients import preprocessed_table
from bids_odfglow.io.formats.images import read_mask, read_voxels
from bids_odfglow.records.group import Contrast
from bids_odfglow.records.scans import Fits, ScanName
from bids_odfglow.records.template import CommonSpace
from bids_odfglow.steps.group.compare import find_in_odfs
from bids_odfglow.steps.group.contrast import permutations_of
from bids_odfglow.steps.group.normalize import Normalizer

LEAST_DIRECTIONS = harmonic_count(ORDER)
"""What each half needs for a reference ODF."""


@dataclass(frozen=True)
class Halves:
    """The ODFs of a scan's two halves, as points on the template."""

    name: ScanName
    first: Path
    second: Path


@dataclass(frozen=True)
class HalfFindings:
    first: Path
    second: Path


def split_volumes(table: GradientTable) -> tuple[Indices, Indices]:
    """Two halves that both cover every shell's sphere, and that share only a lone b0."""
    b0s = np.flatnonzero(table.b0)
    halves = [*b0s[::2]], [*b0s[1::2]] or [*b0s]
    for shell in table.shells():
        closeness = np.abs(table.directions[shell] @ table.directions[shell].T) ** 8
        # How much more crowded the first half is than the second, around each direction.
        crowding, free = np.zeros(len(shell)), np.ones(len(shell), dtype=bool)
        for turn in range(len(shell)):
            sign = 1 - 2 * (turn % 2)
            pick = np.where(free, sign * crowding, np.inf).argmin()
            halves[turn % 2].append(shell[pick])
            crowding += sign * closeness[pick]
            free[pick] = False
    return np.sort(halves[0]), np.sort(halves[1])


def can_be_split(fits: Fits) -> bool:
    table = preprocessed_table(fits.scan)
    return all(table[half].direction_count() >= LEAST_DIRECTIONS for half in split_volumes(table))


def normalize_halves(fits: Fits, space: CommonSpace, folder: Path, device: torch.device) -> Halves:
    """Fit each half of the whole scan, and move it as the reference was moved."""
    name, table = fits.scan.name, preprocessed_table(fits.scan)
    signal = read_voxels(fits.scan.dwi, read_mask(fits.scan.mask)).to(device)
    registered = next(each for each in space.registered if each.name == name)
    normalizer = Normalizer.of(fits, registered, space.coverage, space.smooth_fwhm, device)
    paths = folder / f"{name}_first-half.npy", folder / f"{name}_second-half.npy"
    for path, half in zip(paths, split_volumes(table), strict=True):
        with replacing(path) as partial:
            odfs = fit_reference(signal.T[half].T, table[half])
            np.save(partial, normalizer.odf_points(odfs).cpu().numpy())
    return Halves(name, *paths)


def compare_halves(
    halves: tuple[Halves, ...],
    space: CommonSpace,
    contrast: Contrast,
    permutations: int,
    seed: int,
    folder: Path,
    scratch: Path,
    device: torch.device,
) -> HalfFindings:
    """`halves` are in the order of the contrast's members."""
    mask, drawn = (
        read_mask(space.coverage.mask),
        permutations_of(contrast, permutations, seed),
    )

    def find(files: list[Path], name: str) -> Path:
        kept = folder / f"{name}-half.safetensors"
        return find_in_odfs(files, mask, drawn, kept, scratch, device)

    return HalfFindings(
        find([scan.first for scan in halves], "first"),
        find([scan.second for scan in halves], "second"),
    )
