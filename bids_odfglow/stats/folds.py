"""Cross-fitting's folds, which depend on seed and family, and never on the labels under test."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Set

Folds = Mapping[str, int | None]
"""The fold whose model generates each participant. With one split, those trained on have none."""


def assign_folds(
    family_of: Mapping[str, str], long: Set[str], count: int, test_fraction: float | None, seed: int
) -> Folds:
    """Deal whole families out, so that the participants in `long` are shared evenly."""
    members = defaultdict(list)
    for participant, family in family_of.items():
        members[family].append(participant)
    shuffled = sorted(
        members, key=lambda family: hashlib.sha256(f"{seed} {family}".encode()).digest()
    )
    sizes = {family: len(long & set(members[family])) for family in shuffled}
    if test_fraction is None:
        chosen: Mapping[str, int | None] = {
            **_deal({family: size for family, size in sizes.items() if size}, count),
            **_deal({family: len(members[family]) for family in sizes if not sizes[family]}, count),
        }
    else:
        chosen = _split(sizes, test_fraction)
    return {participant: chosen[family] for participant, family in sorted(family_of.items())}


def _deal(sizes: Mapping[str, int], count: int) -> dict[str, int]:
    loads, folds = [0] * min(count, len(sizes)), {}
    for family, size in sizes.items():
        folds[family] = loads.index(min(loads))
        loads[folds[family]] += size
    return folds


def _split(sizes: Mapping[str, int], test_fraction: float) -> dict[str, int | None]:
    total = sum(sizes.values())
    smallest = min(size for size in sizes.values() if size)
    room = max(smallest, min(round(test_fraction * total), total - 1))
    folds: dict[str, int | None] = {}
    for family, size in sizes.items():
        folds[family] = 0 if size <= room else None
        room -= size if size <= room else 0
    return folds
