"""Which scans were acquired and processed alike, and so may be compared."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from bids_odfglow.diffusion.gradients import GradientTable
from bids_odfglow.diffusion.short_scan import describe_protocol
from bids_odfglow.errors import DataError
from bids_odfglow.io.formats.gradients import preprocessed_table
from bids_odfglow.records.group import Contrast
from bids_odfglow.records.scans import Fits, Generated, ScanName

_SAME_PROTOCOL = 0.1
"""By this share a long scan's shells may differ, as when a few volumes were lost."""


def in_blocks(
    contrast: Contrast, fits: Mapping[ScanName, Fits], generated: Mapping[ScanName, Generated]
) -> tuple[Contrast, list[str]]:
    """The contrast with each member's block, and notes on how the blocks differ."""
    names = [member.name for member in contrast.members]
    whole = _long_protocols([fits[name] for name in names if fits[name].reference])
    conditions = {
        name: {
            "protocol": fits[name].protocol + (f" out of {whole[name]}" if name in whole else ""),
            "correction": f"correction {fits[name].scan.correction}",
            **({"model": generated[name].model} if generated else {}),
        }
        for name in names
    }
    members = [replace(m, block="; ".join(conditions[m.name].values())) for m in contrast.members]
    notes, sizes = list(_differences(contrast, conditions)), Counter(m.block for m in members)
    if alone := ", ".join(str(member.name) for member in members if sizes[member.block] == 1):
        notes.append(f"A scan that is like no other adds nothing to the test: {alone}.")
    return replace(contrast, members=tuple(members)), notes


def _long_protocols(fits: Sequence[Fits]) -> dict[ScanName, str]:
    """For each scan, the cohort's commonest protocol that is nearly its own."""
    tables = {each.scan.name: preprocessed_table(each.scan) for each in fits}
    own = {name: describe_protocol(table) for name, table in tables.items()}
    shells = {own[name]: _shells(table) for name, table in tables.items()}
    common = [protocol for protocol, _ in Counter(own.values()).most_common()]

    def alike(one: str, other: str) -> bool:
        first, second = shells[one], shells[other]
        return len(first) == len(second) and np.allclose(first, second, rtol=_SAME_PROTOCOL)

    return {name: next(each for each in common if alike(own[name], each)) for name in own}


def _shells(table: GradientTable) -> list[tuple[int, float]]:
    return [(len(shell), float(table.bvals[shell].mean())) for shell in table.shells()]


def _differences(
    contrast: Contrast, conditions: Mapping[ScanName, Mapping[str, str]]
) -> Iterator[str]:
    """Refuse groups that share no condition, and say which conditions merely vary."""
    tallies: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for member in contrast.members:
        for aspect, condition in conditions[member.name].items():
            tallies[aspect][condition][member.value] += 1
    for aspect, tally in tallies.items():
        if len(tally) == 1:
            continue
        listing = "; ".join(
            f"{condition}: {_sizes(values, contrast.levels)}"
            for condition, values in sorted(tally.items())
        )
        if all(len(values) == 1 for values in tally.values()):
            raise DataError(
                f"cannot test {contrast.column}: it is confounded with the {aspect} ({listing}); "
                f"the groups must have a {aspect} in common"
            )
        yield (
            f"The scans differ in {aspect} ({listing}). Each {aspect} has its own mean, "
            "and labels are permuted only within it."
        )


def _sizes(values: Counter[str], levels: Sequence[str]) -> str:
    return ", ".join(f"{values[level]} {level}" for level in levels) or f"{values.total()} scans"
