"""Does the model show what is there, or what it has seen before?

    python -m benchmarks.studies.invention [--steps N]

A lesion, and a bundle that crosses where no training brain has one, are planted in held-out brains.
`survives` is how much of the true change in the root ODFs reappears, along its own direction, in a
method's: 1 is all, and 0 none. `radius` is the 90% radius with the change over that without.
"""

import argparse
from collections.abc import Iterator

import torch
from torch import Tensor

from bids_odfglow import api
from bids_odfglow.diffusion.noise import with_noise
from bids_odfglow.diffusion.odf import fit_reference
from bids_odfglow.diffusion.series import Series
from bids_odfglow.geometry import odf
from bids_odfglow.simulate.anatomy import CROSSING, Anatomy, Change, participant_anatomy
from bids_odfglow.simulate.protocols import protocol_table
from bids_odfglow.simulate.signal import clean_signal
from bids_odfglow.simulate.tissue import centred_grid, change_mask, draw_tissue

CHANGES = {
    "lesion": Change("lesion", 0.7, radius=9),
    "crossing": Change("bundle", 0.45, radius=9, axis=(0.58, 0.58, -0.58)),
}
TABLE, SNR = protocol_table("hcp"), 30
GRID = centred_grid(2.5, (22, 22, 22), CROSSING)


def imaged(anatomy: Anatomy, seed: int) -> tuple[api.Fit, Tensor]:
    """The fits of a noisy scan of the window, and its noiseless reference ODFs (x, y, z, 28)."""
    tissue = draw_tissue(anatomy, *GRID)
    clean = clean_signal(tissue, TABLE)
    noisy = with_noise(tissue.image(clean), SNR, torch.Generator().manual_seed(seed))
    fit = api.fit(Series(noisy, GRID[1], TABLE), tissue.brain, dti_directions=20)
    return fit, tissue.image(fit_reference(clean, TABLE))


def survival(model: api.Model, change: Change, seed: int) -> dict[str, float]:
    anatomy = participant_anatomy(seed)
    ball, states = change_mask(anatomy, change, *GRID), []
    # The same noise in both, so that their difference is the change alone.
    for fit, truth in (imaged(each, seed) for each in (anatomy, anatomy.planted(change))):
        made = model.generate_from_signal(fit)
        rows = ball & torch.from_numpy(fit.mask)
        states.append(
            (
                odf.amplitudes_of_odf(truth[rows]),
                odf.amplitudes_of_odf(torch.from_numpy(made.odfs)[rows]),
                odf.analytic_amplitudes(torch.from_numpy(fit.short_tensors)[rows]),
                made.radius[rows].mean(),
            )
        )
    (*before, radius), (*after, planted_radius) = states
    true, generated, analytic = (new - old for old, new in zip(before, after, strict=True))
    return {
        "survives (generated)": float((generated * true).sum() / true.square().sum()),
        "survives (analytic)": float((analytic * true).sum() / true.square().sum()),
        "radius": float(planted_radius / radius),
    }


def report(name: str, model: api.Model) -> Iterator[str]:
    for kind, change in CHANGES.items():
        trials = [survival(model, change, seed) for seed in range(100, 104)]
        means = (
            f"{key} {sum(each[key] for each in trials) / len(trials):.2f}" for key in trials[0]
        )
        yield "\t".join([name, kind, *means])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300)
    steps = parser.parse_args().steps
    print(*report("pretrained", api.Model.load()), sep="\n", flush=True)
    healthy = [imaged(participant_anatomy(seed), seed)[0] for seed in range(8)]
    print(*report("fine-tuned on that place", api.train(healthy, steps=steps)), sep="\n")


if __name__ == "__main__":
    main()
