"""Participants' tables, as spreadsheets save them."""

import csv
import io
import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import pandas as pd

from bids_odfglow.errors import DataError, InputError
from bids_odfglow.io.formats.tables import delimiter_in
from bids_odfglow.io.text import read_text
from bids_odfglow.stats.variables import category

_IDS = ("participant_id", "subject", "subject_id", "participant")
_MISSING = ("", "n/a", "na", "nan", "#n/a", "null")
_SEX_COLUMNS = ("sex", "gender")
_SEXES = {"m": "M", "male": "M", "man": "M", "f": "F", "female": "F", "woman": "F"}
_ID = re.compile(r"(?:sub-)?(\w[\w+-]*)(?:\.0+)?", re.IGNORECASE)


def read_participants(bids_dir: Path, extra_files: Sequence[Path] = ()) -> pd.DataFrame:
    """participants.tsv, if there is one, and further tables, joined on the id.

    The index holds labels without `sub-`, sorted. Cells are strings or NA, and sexes are M and F.
    """
    own = bids_dir / "participants.tsv"
    joined = pd.DataFrame(index=pd.Index([], dtype="string"))
    for path in (own, *extra_files) if os.path.lexists(own) else extra_files:
        table = _read_table(path)
        table.index = _as_on_disk(table.index, bids_dir)
        if table.index.has_duplicates:
            label = table.index[table.index.duplicated()][0]
            raise InputError(path, f"lists participant {label} more than once; keep one row")
        joined = joined.reindex(joined.index.union(table.index))
        for name, values in table.reindex(joined.index).items():
            known = _exact_column(joined, str(name))
            earlier = values if known is None else joined[known]
            clashes = joined.index[(earlier != values).fillna(False)]
            if len(clashes):
                raise InputError(
                    path, f"its {name} for {clashes[0]} contradicts another table; rename one"
                )
            joined[known or name] = earlier.fillna(values)
    return joined.sort_index().rename_axis("participant_id")


def find_column(table: pd.DataFrame, name: str) -> str | None:
    """The column of this name in any letter case. `sex` and `gender` stand in for each other."""
    names = (name, *_SEX_COLUMNS) if _key(name) in _SEX_COLUMNS else (name,)
    return next(filter(None, (_exact_column(table, each) for each in names)), None)


def column(table: pd.DataFrame, name: str) -> "pd.Series[str]":
    """The values of the column that `find_column` finds."""
    found = find_column(table, name)
    if found is None:
        known = ", ".join(table.columns[:20]) or "none; give a table with --participants-file"
        raise DataError(f"the participants' table has no column {name} (it has {known})")
    return table[found]


def as_level(name: str, value: str) -> str:
    """A value that the user typed, spelled as `read_participants` spells it in that column."""
    return _SEXES.get(value.strip().lower(), value) if _key(name) in _SEX_COLUMNS else value


def families(table: pd.DataFrame, setting: Sequence[str], labels: Iterable[str]) -> dict[str, str]:
    """Each participant's family id, by --family. Whoever has none is alone in sub-<label>."""
    name = setting[0] if setting else find_column(table, "family_id")
    ids = column(table, name).dropna().to_dict() if name else {}
    return {label: ids.get(label, f"sub-{label}") for label in labels}


def numbered(family_of: Mapping[str, str]) -> dict[str, int]:
    """Families from 1 up in order of appearance, since their ids must not be passed on."""
    numbers = {family: n for n, family in enumerate(dict.fromkeys(family_of.values()), 1)}
    return {label: numbers[family] for label, family in family_of.items()}


def kinship(table: pd.DataFrame, setting: Sequence[str], labels: Sequence[str]) -> list[str]:
    """Each participant's kind of tie to their family, such as zygosity; empty if it is unknown."""
    # Identical twins are not exchangeable with other siblings, whether or not the user says so.
    names = setting[1:] or [x for x in table.columns if x.casefold().startswith("zygosity")]
    columns = [column(table, name).dropna().to_dict() for name in names]
    return ["/".join(category(each[x]) for each in columns if x in each) for x in labels]


def _read_table(path: Path) -> pd.DataFrame:
    header, *rows = _rows(path)
    names = [_key(name) for name in header]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise InputError(path, f"has two columns named {name}; rename one")
    named = [index for index, name in enumerate(names) if name]
    identifier = next(names.index(name) for name in _IDS if name in names)
    cells = [[None if row[i].lower() in _MISSING else row[i] for i in named] for row in rows]
    table = pd.DataFrame(cells, columns=[header[i] for i in named], dtype="string")
    labels = table.pop(header[identifier])
    if labels.isna().any():
        raise InputError(path, f"a row has values but no {header[identifier]}")
    table.index = pd.Index([_label(typed, path) for typed in labels], dtype="string")
    for name in table.columns:
        if _key(name) in _SEX_COLUMNS:
            table[name] = table[name].str.lower().map(_SEXES).astype("string").fillna(table[name])
    return table


def _label(typed: str, path: Path) -> str:
    """The label in an id, which a spreadsheet may have saved as a number."""
    match = _ID.fullmatch(unicodedata.normalize("NFKC", typed))
    if match is None:
        raise InputError(path, f"{typed!r} is not a participant's id, such as sub-01")
    return match[1]


def _rows(path: Path) -> list[list[str]]:
    """The header, which is the first line that names an id, and the rows under it."""
    lines = io.StringIO(read_text(path), newline="").readlines()
    for start, line in enumerate(lines[:100]):
        delimiter = delimiter_in(line)
        if any(_key(name.strip().strip("\"'")) in _IDS for name in line.split(delimiter)):
            return _parsed(lines, start, delimiter, path)
    raise InputError(path, "has no participant_id column (or Subject, as in HCP's tables)")


def _parsed(lines: list[str], start: int, delimiter: str, path: Path) -> list[list[str]]:
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    try:
        for raw in reader:
            row, number = [cell.strip() for cell in raw], start + reader.line_num
            if not any(row):
                continue
            width = len(rows[0] if rows else row)
            if any(row[width:]):
                cause = f"line {number} has {len(row)} values, but the header has {width} columns"
                raise InputError(path, cause)
            rows.append(row[:width] + [""] * (width - len(row)))
    except csv.Error as error:
        raise InputError(path, f"has a stray quote by line {start + reader.line_num}") from error
    return rows


def _as_on_disk(labels: pd.Index, bids_dir: Path) -> pd.Index:
    """Spell each label as its folder does, if one fits but for letter case and leading zeros."""
    folders = [path.name.removeprefix("sub-") for path in bids_dir.glob("sub-*") if path.is_dir()]
    loose = pd.Series(folders, [label.lstrip("0").lower() for label in folders], dtype="string")
    single = loose[~loose.index.duplicated(keep=False)].to_dict()
    return pd.Index([single.get(each.lstrip("0").lower(), each) for each in labels], dtype="string")


def _exact_column(table: pd.DataFrame, name: str) -> str | None:
    return next((each for each in table.columns if _key(each) == _key(name)), None)


def _key(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip()).casefold()
