"""The table of names that comes with an atlas."""

import csv
import re
from itertools import takewhile
from pathlib import Path

from bids_odfglow.errors import InputError
from bids_odfglow.io.text import read_text

_INDEX_COLUMNS = ("index", "id", "label", "value")
_NAME_COLUMNS = ("name", "region", "label")
_WHOLE = re.compile(r"\d{1,9}(\.0*)?")
_DELIMITED = re.compile(r"(?:(?!\d)[^\t,;]*|[\d.]+ *)([\t,;])")


def read_region_names(path: Path) -> dict[int, str]:
    """Names by label, from a BIDS `dseg.tsv` or from lines of a number and then a name."""
    lines = (line.strip(" ") for line in read_text(path).splitlines())
    try:
        rows = [row for line in lines if not line.startswith("#") and any(row := _cells(line))]
    except csv.Error as error:
        raise InputError(path, f"is not a table of region names ({error})") from error
    index, name = 0, 1
    above = list(takewhile(lambda row: not any(map(_WHOLE.fullmatch, row)), rows))
    if above:
        header = [cell.casefold() for cell in above[-1]]
        index = next((header.index(each) for each in _INDEX_COLUMNS if each in header), index)
        named = (header.index(each) for each in _NAME_COLUMNS if each in header)
        name = next((column for column in named if column != index), name)
    names: dict[int, str] = {}
    for row in rows[len(above) :]:
        if len(row) <= max(index, name) or not _WHOLE.fullmatch(row[index]):
            raise InputError(
                path, f"'{' '.join(row).strip()[:40]}' is not a label's number and its name"
            )
        if names.setdefault(int(float(row[index])), row[name]) != row[name]:
            raise InputError(path, f"gives label {row[index]} two names; keep one")
    if not any(names.values()):
        raise InputError(path, "names no regions; give a label's number and its name on each line")
    return {label: text for label, text in names.items() if text}


def _cells(line: str) -> list[str]:
    if delimited := _DELIMITED.match(line):
        row = next(csv.reader([line], delimiter=delimited[1], skipinitialspace=True))
        return [cell.strip() for cell in row]
    words = line.split()
    # FreeSurfer's tables end a line with four numbers, for a colour.
    if len(words) > 5 and all(map(str.isdigit, words[-4:])):
        del words[-4:]
    return [*words[:1], " ".join(words[1:])]
