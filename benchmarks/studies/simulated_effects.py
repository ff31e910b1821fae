"""Which measure finds a planted difference, and which agrees with the reference.

    python -m benchmarks.studies.simulated_effects DIR [--seeds 3] [app options]

Each effect has the simulator's default size. The study resumes from DIR, and writes every cohort's
scores to DIR/scores.tsv.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import get_args

import pandas as pd

from benchmarks.studies.whole_runs import detection, run_group_level, truth_on_template
from bids_odfglow.simulate.cohort import simulate_cohort
from bids_odfglow.simulate.options import CohortSettings, Effect

FIRST_SEED = 100


def scores(cohort: CohortSettings, folder: Path, options: Sequence[str]) -> pd.DataFrame:
    bids, out = (folder / f"{cohort.effect}-{cohort.seed}-{end}" for end in ("bids", "out"))
    truth = simulate_cohort(bids, cohort)
    results = run_group_level(bids, out, ["--permutations", "2000", *options])
    masks = {p.name.split("_")[0]: p for p in truth.glob("sub-*/dwi/*_desc-effect_mask.nii.gz")}
    iou = pd.read_csv(results / "iou.tsv", sep="\t", index_col="measure")
    found = detection(results, truth_on_template(out, masks)).join(
        iou[["iou", "iou_chance", "iou_ptfce"]]
    )
    return found.reset_index().assign(effect=cohort.effect, seed=cohort.seed)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--effects", nargs="+", choices=get_args(Effect), default=get_args(Effect))
    parser.add_argument("--voxel-size", type=float, default=CohortSettings.voxel_size)
    arguments, options = parser.parse_known_args()
    cohorts = (
        CohortSettings(effect=effect, voxel_size=arguments.voxel_size, seed=FIRST_SEED + seed)
        for seed in range(arguments.seeds)
        for effect in arguments.effects
    )
    table = pd.concat(scores(cohort, arguments.folder, options) for cohort in cohorts)
    table.to_csv(arguments.folder / "scores.tsv", sep="\t", index=False, na_rep="n/a")
    means = table.drop(columns="seed").groupby(["effect", "measure"], sort=False).mean()
    print(f"Means over {arguments.seeds} seeds:\n{means.round(3).to_string(na_rep='n/a')}")


if __name__ == "__main__":
    main()
