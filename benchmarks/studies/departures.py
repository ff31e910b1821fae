"""What each departure from the paper is worth: the default, with one choice changed at a time.

    python -m benchmarks.studies.departures HARDI [--variants NAME ...] [--steps N]

Every variant starts untrained, learns from the first and third scans, and is scored on the second.
With `simulation` for HARDI, it learns from twelve simulated scans and is scored on eight others.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch

from bids_odfglow.diffusion.short_scan import Draw
from bids_odfglow.flow.generation import generate
from bids_odfglow.flow.inputs import TrainingScan
from bids_odfglow.flow.learning import Learner
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.presets import PAPER_ARCHITECTURE, PAPER_SCHEDULE, Architecture, Schedule
from bids_odfglow.geometry import odf
from bids_odfglow.records.scans import Fits, Run, Scan, ScanName
from bids_odfglow.steps.model.train import read_scan
from bids_odfglow.steps.participant.fit import fit_scan
from bids_odfglow.steps.participant.preprocess import preprocess_scan
from workflows.pretraining.scans import draw_scan, draw_window

FIRST_SERIES = Draw(tuple(range(13)), out_of=65)
CPU = torch.device("cpu")
DEVICE = torch.device("cuda") if torch.cuda.is_available() else CPU
MODEL, TRAINING = Architecture(), Schedule(patches=2, learning_rate=5e-3)
SQUEEZED = replace(MODEL, levels=1, coupling_kernel=3)
VARIANTS = {
    "default": (MODEL, TRAINING),
    "reseeded": (MODEL, replace(TRAINING, seed=1)),
    "one-draw": (MODEL, TRAINING),
    "no-augmentation": (MODEL, replace(TRAINING, augmented=0)),
    "likelihood-only": (MODEL, replace(TRAINING, distance_weight=0)),
    "no-anchor": (replace(MODEL, anchored=False), TRAINING),
    "cholesky": (replace(MODEL, tensor_chart="cholesky"), TRAINING),
    "s361": (replace(MODEL, odf_sphere="samples"), TRAINING),
    "resized": (replace(MODEL, resize=32), TRAINING),
    "squeezed": (SQUEEZED, TRAINING),
    "group-action": (replace(SQUEEZED, whole_points=True), TRAINING),
    "directional": (replace(MODEL, angular="directional"), TRAINING),
    "stochastic": (replace(MODEL, angular="stochastic"), TRAINING),
    "paper": (PAPER_ARCHITECTURE, PAPER_SCHEDULE),
}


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


def distance_share(model: OdfGlow, scan: TrainingScan) -> float:
    """The white-matter distance, as a share of that of the tensor's own ODF."""
    made = generate(model, scan.short).odfs.cpu()[scan.white_matter]
    reference = odf.amplitudes_of_odf(scan.odfs[scan.white_matter])
    analytic = odf.analytic_amplitudes(scan.short.tensors[scan.white_matter])
    distances = odf.amplitude_distance(
        torch.stack([odf.amplitudes_of_odf(made), analytic]), reference
    )
    return (distances[0].mean() / distances[1].mean()).item()


def scans_from(
    source: str, out: Path
) -> tuple[Callable[[int, int], TrainingScan], int, int, list[TrainingScan]]:
    """The training scans' loader, their number, the draws of each, and the scans to score."""
    if source == "simulation":
        scans = [
            draw_scan(draw_window(seed, 26, CPU), seed) for seed in range(2 * 10**6, 2 * 10**6 + 20)
        ]
        return lambda number, _: scans[number], 12, 1, scans[12:]
    first, second, third = fitted_scans(Path(source), out)
    measured = [read_scan(fits, CPU) for fits in (first, third, second)]

    def load(number: int, draw: int) -> TrainingScan:
        return measured[number].pair(draw, 8 * number + draw, "rest", "tensor", fibres=False)

    return load, 2, 8, [load(2, 0)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--learning-rates", type=float, nargs="+", default=[None])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        load, count, draws, tested = scans_from(options.source, Path(folder))
        for name, rate in ((n, r) for n in options.variants for r in options.learning_rates):
            architecture, schedule = VARIANTS[name]
            schedule = replace(
                schedule, steps=options.steps, learning_rate=rate or schedule.learning_rate
            )
            model = OdfGlow(architecture, schedule.seed).to(DEVICE)
            trainer = Learner(
                model, load, count, 1 if name == "one-draw" else draws, schedule
            ).trainer
            trainer.standardize()
            began = time.perf_counter()
            trainer.run(name)
            seconds = time.perf_counter() - began
            share = sum(distance_share(model, scan) for scan in tested) / len(tested)
            slabs = min(trainer.history, key=lambda progress: progress.validation_loss)
            print(
                f"{name}\trate {schedule.learning_rate:g}\t{seconds:.0f} s\t"
                f"slabs {slabs.validation_distance:.4f}\tdistance {share:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
