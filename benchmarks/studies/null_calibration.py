"""How often the group test finds a difference where there is none.

    python -m benchmarks.studies.null_calibration [--cohorts 1000]
    python -m benchmarks.studies.null_calibration --pipeline DIR [--cohorts 20] [app options]

The first tests arrays that have a nuisance covariate, folds, identical twins and siblings. The
second simulates scans of such families and runs the whole app; it resumes from DIR.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.studies.whole_runs import analysis_mask, read_maps, run_group_level
from bids_odfglow.simulate.cohort import simulate_cohort
from bids_odfglow.simulate.options import CohortSettings
from tests.null_cohorts import null_cohort, null_p_values

CORRECTIONS = ("pfdr", "pfwe", "ptfce")
PERMUTATIONS = 1000
FIRST_SEED = 1000

Result = tuple[str, np.ndarray, dict[str, float]]
"""A case's name, a cohort's p-map, and its least p after each correction."""


def on_arrays(seed: int) -> Iterator[Result]:
    for name, dim in (("scalar", 1), ("tensor", 6), ("ODF", 44)):
        cohort = null_cohort(seed, dim)
        yield name, *null_p_values(cohort, PERMUTATIONS, seed)
        if dim == 6:
            yield "tensor, families ignored", *null_p_values(cohort, 200, seed, families=False)


def through_the_app(seed: int, folder: Path, options: Sequence[str]) -> Iterator[Result]:
    bids, out = folder / f"{seed}-bids", folder / f"{seed}-out"
    cohort = CohortSettings(participants=24, voxel_size=8, effect_size=0, families=True, seed=seed)
    simulate_cohort(bids, cohort)
    design = f"--covariates age --family family_id zygosity --permutations {PERMUTATIONS}"
    cheap = f"--train-steps 20 --random-seed {seed}"
    results = run_group_level(bids, out, [*design.split(), *cheap.split(), *options])
    corrected = {name: read_maps(results, name) for name in CORRECTIONS}
    for measure, p in read_maps(results, "p").items():
        least = {name: maps[measure].min() for name, maps in corrected.items()}
        yield measure, p[analysis_mask(results)], least


def summary(results: Sequence[Result]) -> pd.DataFrame:
    cases = defaultdict(list)
    for name, p, least in results:
        cases[name].append({"p<0.05": (p < 0.05).mean(), "one voxel": p[len(p) // 2], **least})
    rows = {}
    for name, cohorts in cases.items():
        table = pd.DataFrame(cohorts)
        rows[name] = {
            "voxels at p<0.05": table["p<0.05"].mean(),
            **{f"any {each}<0.05": (table[each] < 0.05).mean() for each in CORRECTIONS},
            **{
                f"KS p, {each}": stats.kstest(table[each], "uniform").pvalue
                for each in ("one voxel", "pfwe", "ptfce")
            },
        }
    return pd.DataFrame.from_dict(rows, orient="index")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--cohorts", type=int)
    parser.add_argument("--pipeline", type=Path)
    arguments, options = parser.parse_known_args()
    count, results = arguments.cohorts or (20 if arguments.pipeline else 1000), []
    for seed in range(FIRST_SEED, FIRST_SEED + count):
        folder = arguments.pipeline
        results += through_the_app(seed, folder, options) if folder else on_arrays(seed)
    print(summary(results).round(3).to_string())
    low, high = np.divide(stats.binom.interval(0.95, count, 0.05), count)
    print(f"Over {count} cohorts, a rate of 0.05 lies from {low:.3f} to {high:.3f} 19 times in 20.")


if __name__ == "__main__":
    main()
