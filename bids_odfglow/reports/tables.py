"""The run's tables, read back for display."""

import csv
import math
from collections.abc import Iterable
from dataclasses import dataclass, fields
from pathlib import Path
from statistics import fmean

import numpy as np

from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.records.scans import Accuracy, Score

METHOD_NAMES = {
    "generated": "Generated ODF",
    "analytic": "Tensor's own ODF",
    "ridge": "Ridge regression on neighbours",
    "direct": "Direct fit to the short scan",
    "population": "Population mean",
    "uniform": "Uniform ODF",
}
FIBRE_METHOD_NAMES = {"generated": "Generated fibre ODF", "csd": "CSD of the short scan"}
_MEASURES = tuple(field.name for field in fields(Score))[1:]


def read_rows(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file, delimiter="\t"))


def number(cell: str | None) -> float:
    """NaN stands for n/a."""
    return math.nan if cell in (None, "", "n/a") else float(cell or "")


@dataclass(frozen=True, eq=False)
class Motion:
    """A confounds table, ours or QSIPrep's. A column that it lacks is NaN."""

    translations: Floats
    """(volumes, 3), in mm."""
    rotations: Floats
    """(volumes, 3), in radians."""
    displacement: Floats
    outlier_slices: Floats

    @classmethod
    def read(cls, path: Path) -> "Motion":
        rows = read_rows(path)

        def column(name: str) -> Floats:
            return np.array([number(row.get(name)) for row in rows])

        shifts, turns = (
            np.column_stack([column(f"{kind}_{axis}") for axis in "xyz"])
            for kind in ("trans", "rot")
        )
        return cls(shifts, turns, column("framewise_displacement"), column("outlier_slices"))

    @property
    def mean_displacement(self) -> float:
        return known_mean(self.displacement)

    @property
    def replaced(self) -> float:
        return float(self.outlier_slices.sum())


def scores_by_method(
    accuracies: Iterable[Accuracy], methods: Iterable[str] = METHOD_NAMES
) -> dict[str, list[Score]]:
    scores = [score for accuracy in accuracies for score in accuracy.scores]
    found = {name: [each for each in scores if each.method == name] for name in methods}
    return {name: each for name, each in found.items() if each}


def mean_scores(
    accuracies: Iterable[Accuracy], methods: Iterable[str] = METHOD_NAMES
) -> dict[str, Score]:
    return {
        method: Score(method, *(known_mean(getattr(s, name) for s in scores) for name in _MEASURES))
        for method, scores in scores_by_method(accuracies, methods).items()
    }


def fibre_scores(accuracies: Iterable[Accuracy]) -> dict[str, Score]:
    """By the names of the methods that gave fibre ODFs."""
    scores = mean_scores(accuracies, FIBRE_METHOD_NAMES).items()
    return {FIBRE_METHOD_NAMES[name]: x for name, x in scores if math.isfinite(x.fod_acc)}


def mean_coverage(accuracies: Iterable[Accuracy]) -> float:
    return known_mean(each.coverage for each in accuracies if each.coverage is not None)


def known_mean(values: Iterable[float]) -> float:
    known = [value for value in values if math.isfinite(value)]
    return fmean(known) if known else math.nan
