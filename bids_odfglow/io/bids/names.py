"""BIDS file names."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from bids_odfglow.errors import InputError

IMAGE_EXTENSIONS = (".nii.gz", ".nii")

_NAME = re.compile(r"((?:[a-zA-Z0-9]+-[^_.]+_)*)([a-zA-Z0-9]+)(\..+)")


@dataclass(frozen=True, eq=False)
class BidsFile:
    """A path, and its name in parts. `entities` keeps the name's order and its short keys."""

    path: Path
    entities: Mapping[str, str]
    suffix: str
    extension: str

    @classmethod
    def parsed(cls, path: Path) -> Self | None:
        match = _NAME.fullmatch(path.name)
        if match is None:
            return None
        pairs = (pair.partition("-")[::2] for pair in match[1].split("_")[:-1])
        return cls(path, dict(pairs), match[2], match[3])

    @property
    def is_image(self) -> bool:
        return self.extension in IMAGE_EXTENSIONS

    def applies_to(self, entities: Mapping[str, str], ignoring: Iterable[str] = ()) -> bool:
        """Whether each entity of this name is among `entities`."""
        return all(
            entities.get(key) == self.entities[key] for key in self.entities.keys() - ignoring
        )


def children(folder: Path) -> list[Path]:
    """What a folder holds, in natural order; nothing if there is no such folder."""
    try:
        return sorted(folder.iterdir(), key=natural_order) if folder.is_dir() else []
    except OSError as error:
        raise InputError(folder, f"cannot be listed ({error.strerror})") from error


def files_in(folder: Path) -> list[BidsFile]:
    """The files of a folder that have BIDS names, links to missing content among them."""
    return list(filter(None, map(BidsFile.parsed, children(folder))))


def natural_order(path: Path) -> tuple[str, Path]:
    """A key that puts run-2 before run-10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path
