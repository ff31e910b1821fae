"""Receipts: which arguments and files a step's result was made from.

They live in the output folder, so work is reused across levels, jobs and work folders, and only
while every setting and every file's content is the same.
"""

import dataclasses
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock
from pydantic import TypeAdapter
from pydantic_core import to_jsonable_python

from bids_odfglow import __version__
from bids_odfglow.io.files import content_hash, write_json, write_text

_CLOCK_TICK_SECONDS = 2


@dataclasses.dataclass(frozen=True)
class Receipt:
    """The record of one step for one owner: a scan, or the study."""

    out: Path
    owner: str
    step: str

    @property
    def path(self) -> Path:
        return self.out / "logs" / "receipts" / self.owner / f"{self.step}.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make another job that wants the same step wait, and then reuse its result."""
        with FileLock(self.path.with_suffix(".lock")):
            yield

    def recall(self, arguments: Mapping[str, object], result_type: Any) -> Any:
        """The result of these arguments, or None if it is not there as it was written."""
        record = self._read()
        if record is None or record["arguments"] != self._fingerprint(arguments):
            return None
        return self.last_result(result_type)

    def last_result(self, result_type: Any) -> Any:
        """The last result, whatever its arguments were, or None if any of its files has changed."""
        record = self._read()
        if record is None or record["version"] != __version__ or not self._intact(record["files"]):
            return None
        result = TypeAdapter(result_type).validate_python(record["result"])
        return _map_paths(result, self.out.joinpath)

    def sign(self, arguments: Mapping[str, object], result: object) -> None:
        """Record a result, and delete what the last one wrote that this one does not have."""
        files = {
            str(self._portable(path)): remembered_hash(self.out, path) for path in _files(result)
        }
        given = {str(self._portable(path)) for path in _files(arguments)}
        self._delete_written(keep={*files, *given})
        record = {
            "version": __version__,
            "arguments": self._fingerprint(arguments),
            "result": to_jsonable_python(
                _map_paths(result, self._portable), inf_nan_mode="strings"
            ),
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
        return json.loads(self.path.read_bytes()) if self.path.exists() else None

    def _intact(self, files: Mapping[str, str]) -> bool:
        return all(
            (self.out / name).is_file() and remembered_hash(self.out, self.out / name) == digest
            for name, digest in files.items()
        )

    def _fingerprint(self, arguments: Mapping[str, object]) -> Any:
        """Files count by their content, so a dataset may move or be mounted elsewhere."""

        def identify(path: Path) -> str:
            if path.is_file():
                return f"{path.name} sha256:{remembered_hash(self.out, path)}"
            return str(self._portable(path)) if path.is_relative_to(self.out) else path.name

        return to_jsonable_python(_map_paths(arguments, identify), inf_nan_mode="strings")

    def _portable(self, path: Path) -> Path:
        return path.relative_to(self.out) if path.is_relative_to(self.out) else path


def remembered_hash(out: Path, path: Path) -> str:
    """A file's content hash, remembered for as long as the file system shows no change."""
    status = path.stat()
    stamp = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    key = hashlib.sha256(bytes(path)).hexdigest()[:32]
    memo = out / "logs" / "receipts" / "hashes" / key
    if memo.exists():
        digest, _, stamped = memo.read_text().partition(" ")
        if stamped == stamp:
            return digest
    # A file written just now could change again without its times moving.
    settled = time.time() - status.st_ctime > _CLOCK_TICK_SECONDS
    digest = content_hash(path)
    if settled:
        write_text(memo, f"{digest} {stamp}")
    return digest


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


def _files(value: object) -> list[Path]:
    found: list[Path] = []

    def note(path: Path) -> Path:
        found.append(path)
        return path

    _map_paths(value, note)
    return [path for path in found if path.is_file()]
