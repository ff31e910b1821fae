"""Where the group level's files go."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.io.derivatives.names import write_sidecar
from bids_odfglow.io.formats.images import write_image, write_voxels
from bids_odfglow.records.scans import Image

_TAKEN = ("template", "figures")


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
