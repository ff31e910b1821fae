"""What the group tests hand on, and where their files go."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.io.derivatives import write_sidecar
from bids_odfglow.io.group_records import CommonSpace, Measure
from bids_odfglow.io.images import write_image, write_voxels
from bids_odfglow.io.records import Failure, Image, ScanName

CORRECTIONS = ("p", "pfdr", "pfwe", "ptfce")

_TAKEN = ("template", "figures")


@dataclass(frozen=True)
class Member:
    """A participant's row of the design, as text."""

    name: ScanName
    value: str
    covariates: tuple[str, ...]
    family: str
    kind: str
    block: str = ""
    """How the scan was acquired and processed. Only members of one block trade labels."""


@dataclass(frozen=True)
class Contrast:
    """What is tested, and on whom."""

    column: str
    levels: tuple[str, ...]
    """The two groups, of which effects are the second minus the first; none if continuous."""
    covariates: tuple[str, ...]
    members: tuple[Member, ...]


@dataclass(frozen=True)
class Exclusion:
    participant: str
    reason: str


@dataclass(frozen=True)
class StatMap:
    stat: str
    """z, effect, or one of `CORRECTIONS`."""
    image: Image
    significant: int | None = None
    """For a p-map, how many voxels lie below 0.05."""


@dataclass(frozen=True)
class Tested:
    """One measure's results."""

    measure: Measure
    maps: tuple[StatMap, ...]
    clusters: Path
    regions: Path | None
    findings: Path | None
    """The small p-values of some relabellings, from which IoU and its chance level follow."""
    relabellings: int
    """How many were tested, the observed one among them."""
    exact: bool
    left_out: int
    """Mask voxels that were constant or not finite."""

    def map(self, stat: str) -> StatMap:
        return next(each for each in self.maps if each.stat == stat)


@dataclass(frozen=True)
class OverlapTables:
    iou: Path
    curve: Path


@dataclass(frozen=True)
class GroupMean:
    level: str
    odf: Image
    spread: Image


@dataclass(frozen=True)
class GroupMeans:
    measure: Measure
    groups: tuple[GroupMean, ...]


@dataclass(frozen=True)
class GroupResult:
    """All that the group level made of one column."""

    folder: Path
    contrast: Contrast
    excluded: tuple[Exclusion, ...]
    cohort: Path
    """The table of who was included, and why the others were not."""
    space: CommonSpace
    mask: Path
    tested: tuple[Tested, ...]
    means: tuple[GroupMeans, ...]
    iou: Path | None
    iou_curve: Path | None
    notes: tuple[str, ...]
    failures: tuple[Failure, ...]


@dataclass(frozen=True, eq=False)
class GroupWriter:
    """Writes images on the template's grid, each with its sidecar."""

    folder: Path
    mask: Tensor
    affine: Floats

    def write(self, name: str, voxels: Tensor, outside: float = 0.0, /, **fields: object) -> Image:
        path = self.folder / f"{name}.nii.gz"
        if outside:
            volume = voxels.new_full(self.mask.shape, outside).masked_scatter_(self.mask, voxels)
            write_image(path, volume, self.affine)
        else:
            write_voxels(path, voxels, self.mask, self.affine)
        return Image(path, write_sidecar(path, fields))


def group_folder(out: Path, column: str) -> Path:
    """OUT/group/<column>. A name that a path cannot hold, or that is taken, gains a checksum."""
    plain = re.fullmatch(r"\w[\w-]{0,63}", column) and column.casefold() not in _TAKEN
    return out / "group" / (column if plain else _spelled_safely(column))


def level_labels(levels: tuple[str, ...]) -> tuple[str, ...]:
    """Each group's label in file names: letters and digits, as BIDS demands."""
    return tuple(
        level if re.fullmatch(r"[A-Za-z0-9]{1,32}", level) else _spelled_safely(level)
        for level in levels
    )


def _spelled_safely(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9]", "", text)[:24] + hashlib.sha256(text.encode()).hexdigest()[:6]
