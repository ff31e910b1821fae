"""Accuracy on three real scans, each held out in turn.

    python -m benchmarks.studies.held_out HARDI [--preset paper] [--start none] [--steps N]

The tensor comes from a scan's first 12-direction series, and the reference from its other four.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from bids_odfglow.diffusion.short_scan import Draw
from bids_odfglow.io.formats.models import PRETRAINED
from bids_odfglow.models.recipe import Recipe
from bids_odfglow.records.scans import Fits, Run, Scan, ScanName
from bids_odfglow.steps.model.generate import generate_scan
from bids_odfglow.steps.model.train import train_model
from bids_odfglow.steps.participant.evaluate import Scorer, evaluate_scan
from bids_odfglow.steps.participant.fit import fit_scan
from bids_odfglow.steps.participant.preprocess import preprocess_scan

FIRST_SERIES = Draw(tuple(range(13)), out_of=65)
CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU


def fitted_scans(hardi: Path, out: Path) -> list[Fits]:
    fits = []
    for image in sorted(hardi.glob("sub-*/dwi/*_dwi.nii.gz")):
        tables = (image.with_name(image.name.replace("nii.gz", end)) for end in ("bval", "bvec"))
        scan = Scan(
            ScanName(image.parts[-3].removeprefix("sub-")), (Run(image.name, image, *tables),)
        )
        preprocessed = preprocess_scan(scan, out, out, "none", 50, False, CPU)
        fits.append(fit_scan(preprocessed, FIRST_SERIES, "rest", out, CPU))
    return fits


def report(title: str, fits: Fits, model_file: Path, out: Path) -> None:
    """The distance is a share of that of the tensor's own ODF."""
    generated = generate_scan(fits, model_file, "signal", None, 0, 1.0, 0, out, DEVICE)
    accuracy, scorer = evaluate_scan(generated), Scorer(fits)
    made, analytic, *_ = accuracy.scores
    print(
        f"{title}\t{fits.scan.name}\tdistance {made.distance / analytic.distance:.3f} "
        f"of {analytic.distance:.4f}\t"
        f"acc {made.acc:.4f} vs {analytic.acc:.4f}\tcoverage {accuracy.coverage:.3f} "
        f"of {int(scorer.white.sum())}\tnovelty {generated.novelty:.2f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("hardi", type=Path)
    parser.add_argument("--preset", choices=("default", "paper"), default="default")
    parser.add_argument("--start", choices=("pretrained", "none"), default="pretrained")
    parser.add_argument("--steps", type=int, help="0 scores the pretrained model as it is")
    options = parser.parse_args()
    start = PRETRAINED if (options.start, options.preset) == ("pretrained", "default") else None
    recipe = Recipe(options.preset, start, options.steps or None, "rest", seed=0)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder)
        scans = fitted_scans(options.hardi, out)
        for fits in scans:
            if options.steps == 0:
                report("pretrained", fits, PRETRAINED, out)
                continue
            began = time.perf_counter()
            others = tuple(each for each in scans if each is not fits)
            model = train_model(others, recipe, None, out, out, DEVICE)
            report(f"trained {time.perf_counter() - began:.0f} s", fits, model.path, out)


if __name__ == "__main__":
    main()
