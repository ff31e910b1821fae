"""Which images of a dataset count: a BIDS filter file, and a pybids database."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from bids.layout import BIDSLayout, parse_file_entities
from bids.layout.models import Config
from sqlalchemy.exc import SQLAlchemyError

from bids_odfglow.errors import InputError
from bids_odfglow.io.text import read_json

_OURS = ("dwi", "fmap")
# One filter file often serves QSIPrep and fMRIPrep as well.
_OTHER_APPS = ("anat", "asl", "bold", "flair", "func", "pet", "roi", "sbref", "t1w", "t2w")
_LABEL = re.compile(r"\.?[a-zA-Z0-9+]+([-.][a-zA-Z0-9+]+)?")
_SHORT_KEYS = {
    "sub": "subject",
    "ses": "session",
    "acq": "acquisition",
    "rec": "reconstruction",
    "dir": "direction",
}


@dataclass(frozen=True)
class Filter:
    """For each datatype, the values that pybids's entities may take."""

    queries: Mapping[str, Mapping[str, list[Any]]]
    indexed: frozenset[Path] | None
    """The files that a database lists, relative to the dataset."""

    def admits(self, source: Path) -> bool:
        """Whether an image counts, by its path within the dataset."""
        if self.indexed is not None and source not in self.indexed:
            return False
        query = dict(self.queries.get(source.parent.name, {}))
        if not query:
            return True
        by_pattern = any(query.pop("regex_search", []))
        found = parse_file_entities(f"/{source.as_posix()}", entities=_entities().values())
        return all(
            any(_matches(key, found.get(key), value, by_pattern) for value in values)
            for key, values in query.items()
        )


def read_filter(filter_file: Path | None, database_dir: Path | None) -> Filter:
    return Filter(
        {} if filter_file is None else _read_queries(filter_file),
        None if database_dir is None else _read_database(database_dir),
    )


def _read_queries(path: Path) -> dict[str, dict[str, list[Any]]]:
    queries = {}
    for name, query in read_json(path).items():
        datatype = name.strip().lower()
        if datatype not in (*_OURS, *_OTHER_APPS) or not isinstance(query, dict):
            example = '{"dwi": {"acquisition": "hardi"}}'
            raise InputError(path, f'"{name}" is not a query for a kind of image, as in {example}')
        if datatype in _OURS:
            queries[datatype] = _query(query, path)
    return queries


def _query(given: Mapping[str, object], path: Path) -> dict[str, list[Any]]:
    query = {_entity(key, path): v if isinstance(v, list) else [v] for key, v in given.items()}
    by_pattern = any(query.get("regex_search", []))
    for key, values in query.items():
        for value in values:
            if not _is_value(value, by_pattern):
                expected = 'a label, a list of labels, null or "*"'
                raise InputError(path, f"{key} takes {expected}, not {json.dumps(value)}")
    return query


def _entity(key: str, path: Path) -> str:
    name = key.strip().lower()
    name = _SHORT_KEYS.get(name, name)
    if name not in _entities() and name != "regex_search":
        raise InputError(path, f'"{key}" is not a BIDS entity, such as session, acquisition or run')
    return name


def _is_value(value: object, by_pattern: bool) -> bool:
    if not isinstance(value, str):
        return value is None or (isinstance(value, int | float) and value % 1 == 0)
    if value == "*" or "Query." in value:
        return True
    if not by_pattern:
        return _LABEL.fullmatch(value.strip()) is not None
    try:
        return bool(re.compile(value))
    except re.error:
        return False


def _matches(key: str, found: object, wanted: object, by_pattern: bool) -> bool:
    if wanted is None or "Query.NONE" in str(wanted):
        return found is None
    if "Query.OPTIONAL" in str(wanted):
        return True
    if found is None:
        return False
    if wanted == "*" or re.search(r"Query\.(ANY|REQUIRED)", str(wanted)):
        return True
    if by_pattern:
        return re.search(str(wanted), str(found), re.IGNORECASE) is not None
    if isinstance(wanted, int | float):
        return str(found).isdecimal() and int(str(found)) == wanted
    label = re.sub(r"^[a-z]+-|^\.", "", str(wanted).strip().lower())
    if key == "run":
        return label.isdecimal() and int(label) == found
    return label == str(found).lower().removeprefix(".")


def _read_database(folder: Path) -> frozenset[Path] | None:
    """The files in a pybids index. Where there is none yet, the folders are quicker to list."""
    if not (folder / "layout_index.sqlite").exists():
        return None
    try:
        layout = BIDSLayout.load(folder)
        paths = map(Path, layout.get_files())
        return frozenset(p.relative_to(layout.root) for p in paths if p.is_relative_to(layout.root))
    except (SQLAlchemyError, ValueError, AttributeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(folder, f"pybids cannot load it ({cause}); index again") from error


@cache
def _entities() -> dict[str, Any]:
    return {**Config.load("bids").entities, **Config.load("derivatives").entities}
