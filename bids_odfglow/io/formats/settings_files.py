"""Settings as TOML: the files that users write, and those that an output folder remembers."""

import difflib
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_origin, get_type_hints

import tomli_w
from pydantic import ConfigDict, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from bids_odfglow.errors import InputError
from bids_odfglow.io.files import write_text
from bids_odfglow.io.text import read_text
from bids_odfglow.settings import ALIASES, PERSONAL_FIELDS, Settings, memory, with_paths_from

_NO_KEYS = ("bids_dir", "output_dir", "level", "per_participant")
_TYPES = {name: kind for name, kind in get_type_hints(Settings).items() if name not in _NO_KEYS}


def read_settings(path: Path) -> dict[str, Any]:
    """The fields of `Settings` that a file sets. Its relative paths start from its own folder."""
    try:
        entries = tomllib.loads(read_text(path).replace("\N{NO-BREAK SPACE}", " "))
    except tomllib.TOMLDecodeError as error:
        raise InputError(path, f'is not TOML ({error}); write lines like model = "none"') from error
    tables, own = entries.pop("participant", {}), list[tuple[str, str, Any]]()
    if not isinstance(tables, dict) or not all(isinstance(x, dict) for x in tables.values()):
        raise InputError(path, "participant must head a table, such as [participant.01]")
    for label, table in tables.items():
        for name, value in _checked(table, path).items():
            if name not in PERSONAL_FIELDS:
                raise InputError(path, f"{name} is the whole study's, and cannot be sub-{label}'s")
            own.append((label.removeprefix("sub-"), name, value))
    return _checked(entries, path) | ({"per_participant": tuple(own)} if own else {})


def _checked(entries: Mapping[str, Any], path: Path) -> dict[str, Any]:
    values = {}
    for key, value in entries.items():
        name = key.lower().replace("-", "_")
        name = ALIASES.get(name, name)
        if name not in _TYPES:
            near = "".join(
                f"; did you mean {x}?" for x in difflib.get_close_matches(name, _TYPES, 1)
            )
            raise InputError(path, f"sets {key}, which is not a setting{near}")
        if name in values:
            raise InputError(path, f"sets {name} twice")
        if value == "" or (isinstance(value, bool) and _TYPES[name] is not bool):
            raise InputError(path, f"{key} needs a value of its own kind, not {value!r}")
        if get_origin(_TYPES[name]) is tuple and not isinstance(value, list):
            value = [value]
        try:
            adapter = TypeAdapter(_TYPES[name], config=ConfigDict(coerce_numbers_to_str=True))
            values[name] = adapter.validate_python(
                memory(str(value)) if name == "mem_mb" else value
            )
        except ValidationError as error:
            raise InputError(path, f"{key} = {value!r}: {error.errors()[0]['msg']}") from error
        except ValueError as error:
            raise InputError(path, f"{key} = {value!r}: {error}") from error
    return with_paths_from(path.parent, values)


def settings_text(values: Mapping[str, Any], names: Iterable[str]) -> str:
    chosen = {name: values[name] for name in names if values.get(name) is not None}
    for label, name, value in sorted(chosen.pop("per_participant", ()), key=lambda own: own[:2]):
        chosen.setdefault("participant", {}).setdefault(label, {})[name] = value
    return tomli_w.dumps(to_jsonable_python(chosen))


def write_settings(path: Path, values: Mapping[str, Any], names: Iterable[str]) -> Path:
    return write_text(path, settings_text(values, names))
