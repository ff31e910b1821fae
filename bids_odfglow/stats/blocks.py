"""Exchangeability blocks: scans that were acquired and processed alike, and so may be compared."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from bids_odfglow.errors import DataError


def describe_blocks(
    conditions: Sequence[Mapping[str, str]], values: Sequence[str], levels: Sequence[str]
) -> Iterator[str]:
    """Say in which aspects the scans differ, and refuse groups that share no condition.

    Each scan has a condition for each aspect, such as its protocol, and a value under test.
    """
    tallies: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for scan, value in zip(conditions, values, strict=True):
        for aspect, condition in scan.items():
            tallies[aspect][condition][value] += 1
    for aspect, tally in tallies.items():
        if len(tally) == 1:
            continue
        listing = "; ".join(f"{name}: {_sizes(tally[name], levels)}" for name in sorted(tally))
        if all(len(counts) == 1 for counts in tally.values()):
            raise DataError(
                f"it is confounded with the {aspect} ({listing}); "
                f"the groups must have a {aspect} in common"
            )
        yield (
            f"The scans differ in {aspect} ({listing}). Each {aspect} has its own mean, "
            "and labels are permuted only within it."
        )


def _sizes(values: Counter[str], levels: Sequence[str]) -> str:
    return ", ".join(f"{values[level]} {level}" for level in levels) or f"{values.total()} scans"
