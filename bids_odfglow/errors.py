"""The failures that users can mend. Each message is one line: the cause, then what to do."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path


class OdfGlowError(Exception):
    """A failure that the commands print as one line, with no traceback."""


class SettingsError(OdfGlowError):
    """The options contradict each other, or ask for what this machine lacks."""


class DataError(OdfGlowError):
    """Arrays or tables cannot support what was asked of them."""


class InputError(OdfGlowError):
    """A file cannot be used as it is."""

    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(path, cause)
        self.path = path
        self.cause = cause

    def __str__(self) -> str:
        return f"{self.path}: {self.cause}"


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Name the file behind a `DataError`, which the array code cannot know."""
    try:
        yield
    except DataError as error:
        raise InputError(path, str(error)) from error


def without_folders(message: str, *folders: Path | None) -> str:
    """A message fit for files that are shared: paths in these folders become relative to them."""
    for folder in sorted(filter(None, folders), key=lambda folder: -len(folder.parts)):
        if folder.name:
            message = message.replace(f"{folder}/", "").replace(str(folder), folder.name)
    return message


def listed(values: Iterable[object], most: int = 8) -> str:
    """The first few values, for a message."""
    words = list(map(str, values))
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
