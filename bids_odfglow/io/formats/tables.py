"""Delimited text: the cells of users' tables, and the tables that we write."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from bids_odfglow.io.files import write_text

_DELIMITERS = "\t;, "
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def delimiter_in(sample: str) -> str:
    """The first of tab, semicolon, comma and space that a piece of a table uses."""
    sniffer = csv.Sniffer()
    sniffer.preferred = list(_DELIMITERS)
    # The space serves a lone column, and quotes would set the sniffer on the text within them.
    bare = re.sub(r"[\r\n\"']", "", sample) + " "
    return sniffer.sniff(bare, _DELIMITERS).delimiter


def write_tsv(
    path: Path, rows: Iterable[Mapping[str, object]], columns: Sequence[str] = ()
) -> Path:
    """Write rows under their keys, or under `columns`. No text can become a spreadsheet formula."""
    rows = list(rows)
    columns = columns or list(dict.fromkeys(key for row in rows for key in row))
    text = io.StringIO()
    writer = csv.writer(text, delimiter="\t", lineterminator="\n")
    writer.writerow(map(_cell, columns))
    writer.writerows([_cell(row.get(column)) for column in columns] for row in rows)
    return write_text(path, text.getvalue())


def _cell(value: object) -> str:
    if isinstance(value, float):
        return "n/a" if math.isnan(value) else f"{value:.8g}"
    text = " ".join(str(value).split())
    if value is None or not text:
        return "n/a"
    return f"'{text}" if text[0] in "=+-@" and not _NUMBER.fullmatch(text) else text
