"""Writing files whole or not at all, locking them, and knowing them by their content."""

import errno
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from filelock import FileLock

from bids_odfglow.errors import InputError

PARTIAL = ".partial"
writer = ContextVar("writer", default="")
"""The job that is writing. Partial files bear its name, so that a dead job's can be told apart."""

_PROBE_BYTES = 2**20
_place = ContextVar[Callable[[Path, Path], object]]("place", default=Path.replace)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden path to write to, which takes the place of `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f"{PARTIAL}-{writer.get()}-{uuid.uuid4().hex[:8]}-{path.name}")
    try:
        yield partial
        _place.get()(partial, path)
    except Exception as error:
        if full := error if is_disk_full(error) else _refusal_to_grow(partial):
            raise OSError(full.args[0], full.args[1], str(path)) from error
        raise
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def holding_back(is_held: Callable[[Path], bool]) -> Iterator[dict[Path, Path]]:
    """Files that are written in the block stay hidden, for the caller to put in place together."""
    held: dict[Path, Path] = {}

    def place(partial: Path, path: Path) -> None:
        if is_held(path):
            path = held.setdefault(path, partial.with_name(f"{partial.name}.whole"))
        partial.replace(path)

    before = _place.set(place)
    try:
        yield held
    finally:
        _place.reset(before)
        for hidden in held.values():
            hidden.unlink(missing_ok=True)


@contextmanager
def locked(path: Path, wait: bool = True) -> Iterator[None]:
    """Hold a lock against other processes. Without `wait`, a held one raises `TimeoutError`."""
    # A lock that is only a file's existence would outlive a killed job, and hang the next.
    lock = FileLock(path, blocking=wait, fallback_to_soft=False)
    try:
        lock.acquire()
    except OSError as error:
        if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
            advice = "choose a folder on another, or ask for it to be mounted with flock"
            raise InputError(path.parent, f"its file system has no file locks; {advice}") from error
        raise
    try:
        yield
    finally:
        lock.release()


def check_writable(folder: Path) -> None:
    """Refuse a folder that can neither be written to nor made. Nothing is made here."""
    nearest = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
        raise InputError(folder, "is not a folder that can be written to")


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def _refusal_to_grow(partial: Path) -> OSError | None:
    """NumPy, torch and safetensors each hide a full disk in an error of their own."""
    try:
        with partial.open("ab") as file:
            file.write(bytes(_PROBE_BYTES))
    except OSError as error:
        return error if is_disk_full(error) else None
    return None


def explain(error: Exception) -> str:
    """One line for the user: the file, the cause and, for a full disk, what to do."""
    if not isinstance(error, OSError) or not error.strerror:
        return str(error)
    place = f"{error.filename}: " if error.filename else ""
    advice = "; make room, and the same command goes on from here" if is_disk_full(error) else ""
    return f"{place}{error.strerror}{advice}"


def write_text(path: Path, text: str) -> Path:
    content = text.encode()
    # On a shared file system, replacing a file can fail the jobs that are reading it.
    with suppress(OSError):
        if path.read_bytes() == content:
            return path
    with replacing(path) as partial:
        partial.write_bytes(content)
    return path


def write_json(path: Path, content: Mapping[str, object]) -> Path:
    return write_text(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
