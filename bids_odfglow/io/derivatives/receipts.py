"""Receipts: which arguments and files a step's result was made from.

They live in the output folder, so work is reused across levels, jobs and work folders, and only
while every setting and every file's content is the same.
"""

import dataclasses
import hashlib
import json
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError
from pydantic_core import to_json

from bids_odfglow import __version__
from bids_odfglow.io.derivatives.jobs import locked
from bids_odfglow.io.files import content_hash, write_json, write_text

_CLOCK_TICK_SECONDS = 2
_adapter = cache(TypeAdapter)


@dataclasses.dataclass(frozen=True)
class Receipt:
    """The record of one step for one owner: a scan, or the study."""

    out: Path
    owner: str
    step: str

    @property
    def path(self) -> Path:
        return self.out / "logs" / "receipts" / self.owner / f"{self.step}.json"

    def locked(self) -> AbstractContextManager[None]:
        """Make another job that wants the same step wait, and then reuse its result."""
        return locked(self.path.with_suffix(".lock"))

    def recall(self, arguments: Mapping[str, object], result_type: Any) -> Any:
        """The result of these arguments, or None if it is not there as it was written."""
        record = self._read()
        if record is None or record["arguments"] != self.fingerprint(arguments):
            return None
        return self._result(record, result_type)

    def last_result(self, result_type: Any) -> Any:
        """The last result, whatever its arguments were, or None if any of its files has changed."""
        record = self._read()
        return None if record is None else self._result(record, result_type)

    def sign(self, arguments: Mapping[str, object], result: object, fingerprint: Any) -> None:
        """Record a result, and delete what the last one wrote that this one does not have."""
        files = {
            str(self._portable(path)): remembered_hash(self.out, path) for path in files_in(result)
        }
        given = {str(self._portable(path)) for path in files_in(arguments)}
        self._delete_written(keep={*files, *given})
        record = {
            "version": __version__,
            "arguments": fingerprint,
            "result": _as_json(_map_paths(result, self._portable)),
            "files": files,
            "written": sorted(files.keys() - given),
        }
        write_json(self.path, record)

    def withdraw(self) -> None:
        """Delete the receipt, and the outputs that its step wrote."""
        self._delete_written(keep=set())
        self.path.unlink(missing_ok=True)

    def _delete_written(self, keep: set[str]) -> None:
        for name in (self._read() or {}).get("written", ()):
            if name not in keep and not Path(name).is_absolute():
                (self.out / name).unlink(missing_ok=True)

    def _read(self) -> dict[str, Any] | None:
        try:
            record: dict[str, Any] = json.loads(self.path.read_bytes())
        # A host that loses power can leave a file empty, although it was written whole.
        except (FileNotFoundError, ValueError):
            return None
        return record

    def _result(self, record: Mapping[str, Any], result_type: Any) -> Any:
        if record["version"] != __version__ or not self._intact(record["files"]):
            return None
        try:
            result = _adapter(result_type).validate_python(record["result"])
        except ValidationError:
            return None
        return _map_paths(result, self.out.joinpath)

    def _intact(self, files: Mapping[str, str]) -> bool:
        return all(
            (self.out / name).is_file() and remembered_hash(self.out, self.out / name) == digest
            for name, digest in files.items()
        )

    def fingerprint(self, arguments: Mapping[str, object]) -> Any:
        """Files count by their content, so a dataset may move or be mounted elsewhere."""

        def identify(path: Path) -> str:
            if path.is_file():
                return f"{path.name} sha256:{remembered_hash(self.out, path)}"
            return str(self._portable(path)) if path.is_relative_to(self.out) else path.name

        return _as_json(_map_paths(arguments, identify))

    def _portable(self, path: Path) -> Path:
        return path.relative_to(self.out) if path.is_relative_to(self.out) else path


def remembered_hash(out: Path, path: Path) -> str:
    """A file's content hash, remembered for as long as the file system shows no change."""
    status = path.stat()
    stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    # A file written just now could change again without its times moving.
    if time.time() - status.st_ctime < _CLOCK_TICK_SECONDS:
        return content_hash(path)
    return _settled_hash(out, path, stamp)


@lru_cache(maxsize=2**17)
def _settled_hash(out: Path, path: Path, stamp: str) -> str:
    key = hashlib.sha256(bytes(path)).hexdigest()
    memo = out / "logs" / "receipts" / "hashes" / key[:2] / key[2:32]
    with suppress(OSError, ValueError):
        digest, _, stamped = memo.read_text().partition(" ")
        if stamped == stamp:
            return digest
    digest = content_hash(path)
    write_text(memo, f"{digest} {stamp}")
    return digest


def _as_json(value: object) -> Any:
    """As it will be read back. NaN becomes a string, since as a number it equals nothing."""
    return json.loads(to_json(value, inf_nan_mode="strings"))


def _map_paths(value: Any, function: Callable[[Path], object]) -> Any:
    if isinstance(value, Path):
        return function(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **_map_paths(fields, function))
    if isinstance(value, Mapping):
        return {key: _map_paths(item, function) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return tuple(_map_paths(item, function) for item in value)
    return value


def files_in(value: object) -> list[Path]:
    """The files that a record names, at any depth."""
    found: list[Path] = []

    def note(path: Path) -> Path:
        found.append(path)
        return path

    _map_paths(value, note)
    return [path for path in found if path.is_file()]
