"""The cache: an entry for each step, with its result and what that was made from.

Entries live in the output folder, so work is reused across levels, jobs and work folders. They
hold only a checksum of a step's arguments, and they tell our files from the user's.
"""

import copy
import hashlib
import json
import re
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from bids_odfglow.errors import InputError
from bids_odfglow.io.files import content_hash, holding_back, locked, write_text

CACHE = Path("logs", "receipts")
BANNER = re.compile(r'<section id="outdated".*?</section>', re.DOTALL)
"""What marks a page as outdated. It is no part of the page's content."""

_NO_RESULT = re.compile(rf"(work|{CACHE})/|(.*/)?odfglow-\w{{8}}/")
_CLOCK_TICK_SECONDS = 2
_adapter = cache(TypeAdapter)

Result = TypeVar("Result")


@dataclass(frozen=True)
class Key:
    """What a result was made from."""

    arguments: str = ""
    """A checksum, in which files count by their content."""
    revision: int = 1
    device: str | None = None
    """With its precision, for a step that can use a GPU. None agrees with any."""
    inputs: tuple[str, ...] = ()
    """The hashes of the files among the arguments."""
    sources: dict[str, str] = field(default_factory=dict)
    """The other results in OUT that it rests on, with their hashes."""

    def agrees_with(self, other: "Key") -> bool:
        alike = None in (self.device, other.device) or self.device == other.device
        return alike and (self.arguments, self.revision) == (other.arguments, other.revision)


@dataclass(frozen=True)
class Stored:
    """An entry's content. Files in OUT are named from there, so that it may move."""

    key: Key = Key()
    result: Any = None
    files: dict[str, str] = field(default_factory=dict)
    """Those that the result names, with their hashes."""
    written: tuple[str, ...] = ()
    """Those of them that this step wrote."""
    pending: tuple[str, ...] = ()
    """The hashes of new files, while they are being put in place."""


_STORED = TypeAdapter(Stored)


@dataclass(frozen=True, order=True)
class Entry:
    out: Path
    owner: str
    """A scan, a participant, `group-<column>` or `study`."""
    step: str

    @property
    def path(self) -> Path:
        return self.out / CACHE / self.owner / f"{self.step}.json"

    @property
    def participant(self) -> str | None:
        return self.owner.partition("_")[0][4:] if self.owner.startswith("sub-") else None

    def locked(self) -> AbstractContextManager[None]:
        return locked(self.path.with_suffix(".lock"))

    def read(self) -> Stored:
        try:
            return _STORED.validate_json(self.path.read_bytes())
        # A host that loses power can leave a file empty, although it was written whole.
        except (FileNotFoundError, ValueError):
            return Stored()

    def write(self, stored: Stored) -> None:
        write_text(self.path, to_json(stored, inf_nan_mode="strings").decode())

    def result(self, kind: Any) -> Any:
        """The finished result, whatever made it, or None if any of its files has changed."""
        stored = self.read()
        if stored.result is None or changed(self.out, stored.files):
            return None
        with suppress(ValidationError):
            return map_paths(_adapter(kind).validate_python(stored.result), self.out.joinpath)
        return None

    def load(self, key: Key, kind: Any) -> Any:
        """The result for this key, or None."""
        return self.result(kind) if self.read().key.agrees_with(key) else None

    def store(self, key: Key, make: Callable[[], Result], *working: Path) -> Result:
        """Make a result. The last one stays until this is whole, and is then replaced at once.

        Only what is written outside OUT, or in the `working` folders, can be read back meanwhile.
        """

        def is_held(path: Path) -> bool:
            return is_result(self.out, path) and not any(map(path.is_relative_to, working))

        old = self.read()
        self._spare_the_users(old, {self.out / name: None for name in old.written})
        with holding_back(is_held) as held:
            result = make()
            new = {path: _content_hash(hidden, path.suffix) for path, hidden in held.items()}
            self._spare_the_users(old, new)
            # If this job dies among the renames, the next still knows both versions as ours.
            self.write(replace(old, pending=(*old.pending, *new.values())))
            for path, hidden in held.items():
                hidden.replace(path)
        files, renewed = _hashes(self.out, files_in(result)), [self._name(path) for path in held]
        written = [x for x in files if x in renewed or x not in key.sources]
        self._delete(old, keep=[*files, *key.sources])
        key = replace(key, sources={x: key.sources[x] for x in key.sources if x not in written})
        self.write(Stored(key, map_paths(result, self._name), files, tuple(written)))
        return result

    def load_or_store(self, key: Key, kind: Any, make: Callable[[], Result]) -> Result:
        """Another job that wants the same result waits, and then finds it."""
        with self.locked():
            found: Result | None = self.load(key, kind)
            return self.store(key, make) if found is None else found

    def note(self, value: object) -> None:
        """Keep a value that no step made, or forget an empty one."""
        if value:
            files = _hashes(self.out, files_in(value))
            self.write(Stored(result=map_paths(value, self._name), files=files))
        else:
            self.path.unlink(missing_ok=True)

    def invalidate(self) -> None:
        """Have the step run again. Its result stays until then."""
        with self.locked():
            stored = self.read()
            self.write(replace(stored, key=replace(stored.key, arguments="")))

    def remove(self) -> None:
        """Delete the entry, and those of its files that are still as it wrote them."""
        self._delete(self.read(), keep=())
        self.path.unlink(missing_ok=True)

    def _delete(self, stored: Stored, keep: Iterable[str]) -> None:
        for name in set(stored.written).difference(keep):
            path = self.out / name
            if is_result(self.out, path) and hash_of(self.out, path) == stored.files[name]:
                path.unlink(missing_ok=True)

    def _spare_the_users(self, old: Stored, new: Mapping[Path, str | None]) -> None:
        for path, digest in new.items():
            ours = (None, digest, old.files.get(self._name(path)), *old.pending)
            is_theirs = is_result(self.out, path) and hash_of(self.out, path) not in ours
            if is_theirs and path.stat().st_size:
                advice = "move it away, and give its folder to --masks if it is a mask to use"
                raise InputError(path, f"is not as bids-odfglow wrote it, so it is kept; {advice}")

    def _name(self, path: Path) -> str:
        return _name(self.out, path)


def entries(out: Path, pattern: str = "*/*") -> list[Entry]:
    """Those whose `owner/step` fits a pattern."""
    paths = (out / CACHE).glob(f"{pattern}.json")
    return sorted(Entry(out, x.parent.name, x.stem) for x in paths if not x.name.startswith("."))


def key_of(out: Path, arguments: object, rests_on: object = None) -> Key:
    """`rests_on` holds the results that a step depends on, where its arguments do not."""
    hashes = _hashes(out, files_in(arguments))

    def identify(path: Path) -> str:
        if digest := hashes.get(_name(out, path)):
            return f"{path.name} sha256:{digest}"
        return _name(out, path) if path.is_relative_to(out) else path.name

    named = hashes if rests_on is None else _hashes(out, files_in(rests_on))
    sources = {name: digest for name, digest in named.items() if is_result(out, out / name)}
    inputs = tuple(sorted(set(hashes.values())))
    return Key(checksum(map_paths(arguments, identify)), inputs=inputs, sources=sources)


def checksum(value: object) -> str:
    """Empty fields do not count, so a record may gain one without its results being redone."""

    def filled(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: each for name, each in fields.items() if each not in (None, "", [], {})}

    plain = json.loads(to_json(value, inf_nan_mode="strings"), object_hook=filled)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def is_result(out: Path, path: Path) -> bool:
    """Whether a file lies in OUT, outside the work folder and the cache."""
    inside = path.is_relative_to(out) and ".." not in path.parts
    return inside and not _NO_RESULT.match(_name(out, path))


def changed(out: Path, hashes: Mapping[str, str]) -> list[str]:
    return [name for name, digest in hashes.items() if hash_of(out, out / name) != digest]


def hash_of(out: Path, path: Path) -> str | None:
    """A file's content hash, remembered for as long as the file system shows no change."""
    try:
        status = path.stat()
        # A file written just now could change again without its times moving.
        if time.time() - status.st_ctime < _CLOCK_TICK_SECONDS:
            return _content_hash(path, path.suffix)
        stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        return _settled_hash(out, path, stamp)
    except (FileNotFoundError, IsADirectoryError):
        return None


def map_paths(value: Any, function: Callable[[Path], object]) -> Any:
    """A copy of a record, with every path in it passed through a function."""
    if isinstance(value, Path):
        return function(value)
    if hasattr(value, "__dataclass_fields__"):
        twin = copy.copy(value)
        vars(twin).update(map_paths(vars(value), function))
        return twin
    if isinstance(value, dict):
        return {key: map_paths(item, function) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(map_paths(item, function) for item in value)
    return value


def files_in(value: object) -> list[Path]:
    """The files that a record names, at any depth."""
    found: list[Path] = []
    map_paths(value, found.append)
    return [path for path in dict.fromkeys(found) if path.is_file()]


def _name(out: Path, path: Path) -> str:
    return str(path).removeprefix(f"{out}/")


def _hashes(out: Path, paths: Iterable[Path]) -> dict[str, str]:
    return {_name(out, path): hash_of(out, path) or "" for path in paths}


def _content_hash(path: Path, suffix: str) -> str:
    if suffix != ".html":
        return content_hash(path)
    page = BANNER.sub("", path.read_bytes().decode(errors="replace"))
    return hashlib.sha256(page.encode()).hexdigest()


@lru_cache(maxsize=2**17)
def _settled_hash(out: Path, path: Path, stamp: str) -> str:
    key = hashlib.sha256(bytes(path)).hexdigest()
    memo = out / CACHE / "hashes" / key[:2] / key[2:32]
    with suppress(OSError, ValueError):
        digest, _, stamped = memo.read_text().partition(" ")
        if stamped == stamp:
            return digest
    digest = _content_hash(path, path.suffix)
    if (out / CACHE).is_dir():
        write_text(memo, f"{digest} {stamp}")
    return digest
