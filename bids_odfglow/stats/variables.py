"""Columns of text as the variables of a design."""

import re
from collections.abc import Sequence

import numpy as np

from bids_odfglow.errors import DataError
from bids_odfglow.stats.design import Floats

_MOST_CODES = 5
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?")
_DECIMAL_COMMA = re.compile(r"[-+]?\d+,\d+")


def category(cell: str) -> str:
    """What cells of one category share, whatever their letter case, and whether 1 or 1.0."""
    text = " ".join(cell.split()).casefold()
    return repr(float(text)) if _NUMBER.fullmatch(text) else text


def choose_levels(name: str, cells: Sequence[str], wanted: Sequence[str] = ()) -> tuple[str, ...]:
    """The two groups to compare, spelled as in the column, or none if it is continuous.

    A few whole numbers are codes. More of them, or fractions, are measurements.
    """
    spelled = _categories(cells)
    listing = ", ".join([*spelled.values()][:8])
    if len(spelled) > 8:
        listing += ", ..."
    for level in wanted:
        if category(level) not in spelled:
            raise DataError(f"--levels names {level}, but {name} holds {listing or 'no values'}")
    if wanted:
        if category(wanted[0]) == category(wanted[1]):
            raise DataError(f"--levels names {wanted[0]} twice; name two different groups")
        return tuple(spelled[category(level)] for level in wanted)
    if len(spelled) < 2:
        held = f"only the value {listing}" if spelled else "no values"
        raise DataError(f"{name} holds {held} for these participants, so there is nothing to test")
    if len(spelled) == 2:
        return tuple(spelled.values())
    if is_numeric(name, cells):
        few = len(spelled) <= min(_MOST_CODES, len(cells) - 1)
        if not (few and all(float(cell).is_integer() for cell in cells)):
            return ()
    raise DataError(f"{name} holds {listing}; name the two groups to compare with --levels")


def is_numeric(name: str, cells: Sequence[str]) -> bool:
    """Whether all are numbers. Measurements with a stray word must not pass for categories."""
    words = [cell for cell in cells if not _NUMBER.fullmatch(cell)]
    if commas := [word for word in words if _DECIMAL_COMMA.fullmatch(word)]:
        raise DataError(f"{name} holds {commas[0]}; write numbers with a decimal point")
    if words and len(set(cells) - set(words)) > max(len(set(words)), 2):
        raise DataError(f"{name} holds numbers, but also {words[0]}; make that a number or n/a")
    return not words


def encode_tested(cells: Sequence[str], levels: Sequence[str]) -> Floats:
    """0 for the first level and 1 for the second or, without levels, the numbers themselves."""
    if not cells:
        raise DataError("nobody is left")
    for level in levels:
        if category(level) not in map(category, cells):
            raise DataError(f"nobody is left in the group {level}")
    if not levels:
        return np.array([float(cell) for cell in cells])
    return np.array([category(cell) == category(levels[1]) for cell in cells], dtype=float)


def encode_covariate(name: str, cells: Sequence[str]) -> Floats:
    """Numbers as one column (n, 1), and categories as a column for each but the first."""
    if is_numeric(name, cells):
        return np.array([[float(cell)] for cell in cells])
    others = [*_categories(cells)][1:]
    return np.array([[category(cell) == other for other in others] for cell in cells], dtype=float)


def _categories(cells: Sequence[str]) -> dict[str, str]:
    """A spelling of each category, with numbers in order of size and words by the alphabet."""

    def place(cell: str) -> tuple[float, str, str]:
        return float(cell) if _NUMBER.fullmatch(cell) else np.inf, category(cell), cell

    spelled: dict[str, str] = {}
    for cell in sorted(cells, key=place):
        spelled.setdefault(category(cell), cell)
    return spelled
