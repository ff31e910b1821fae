"""The table of names that comes with an atlas."""

import csv
import re
from pathlib import Path

from bids_odfglow.errors import InputError
from bids_odfglow.io.text import read_text

_INDEX_COLUMNS = ("index", "id", "label", "value")
_NAME_COLUMNS = ("name", "region", "label")
_WHOLE = re.compile(r"\d{1,9}(\.0*)?")


def read_region_names(path: Path) -> dict[int, str]:
    """Names by label, from a BIDS `dseg.tsv` or from lines of a number and then a name."""
    lines = [line for line in read_text(path).splitlines() if line.strip()[:1] not in "#"]
    first = next(iter(lines), "")
    delimiter = next((each for each in "\t,;" if each in first.strip()), " ")
    try:
        table = csv.reader(
            (line.strip() if delimiter == " " else line for line in lines),
            delimiter=delimiter,
            skipinitialspace=True,
        )
        rows = [[cell.strip() for cell in row] for row in table]
    except csv.Error as error:
        raise InputError(path, f"is not a table of region names ({error})") from error
    rows = [row for row in rows if any(row)]
    index, name = 0, 1
    if rows and not _WHOLE.fullmatch(rows[0][0]):
        header = [cell.casefold() for cell in rows.pop(0)]
        index = next((header.index(each) for each in _INDEX_COLUMNS if each in header), index)
        name = next(
            (header.index(c) for c in _NAME_COLUMNS if c in header and c != header[index]), 1
        )
    names: dict[int, str] = {}
    for row in rows:
        if len(row) <= max(index, name) or not _WHOLE.fullmatch(row[index]):
            raise InputError(path, f"'{' '.join(row)[:40]}' is not a label's number and its name")
        if names.setdefault(int(float(row[index])), row[name]) != row[name]:
            raise InputError(path, f"gives label {row[index]} two names; keep one")
    if not names:
        raise InputError(path, "names no regions; give a label's number and its name on each line")
    return names
