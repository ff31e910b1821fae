"""Train the model that ships with bids-odfglow, on simulation alone.

    python -m workflows.pretraining.pretrain bids_odfglow/models/pretrained.safetensors

Brains and scans are simulated on the training device, as they are needed.
"""

import argparse
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch
from pytorch_optimizer import SOAP

from bids_odfglow.diffusion.novelty import Traits
from bids_odfglow.flow.examples import Example
from bids_odfglow.flow.generation import calibrate, generate
from bids_odfglow.flow.inputs import TrainingScan
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.presets import DEFAULT_ARCHITECTURE, Architecture, Schedule
from bids_odfglow.flow.radius import radius_cues
from bids_odfglow.flow.training import Trainer
from bids_odfglow.geometry.odf import odf_distance
from bids_odfglow.io.formats.models import ModelCard, save_model
from workflows.pretraining.scans import Window, draw_scan, draw_window

OPTIMIZER = partial(SOAP, betas=(0.9, 0.99), precondition_frequency=20)
"""Adam in Shampoo's eigenbasis (Vyas et al. 2024), which needs far fewer steps here."""
REAL_MARGIN = 0.46
"""Real references lie further off than simulated ones. docs/pretrained.md has its measurement."""
HELD_OUT_SEEDS = 10**6
"""Validation and calibration use the seeds from here on."""


@dataclass
class Simulation:
    """So many scans, of fewer brains, which are slower to draw and are therefore kept."""

    model: OdfGlow
    scans: int
    brains: int
    size: int
    _windows: dict[int, Window] = field(default_factory=dict)

    def __len__(self) -> int:
        return self.scans

    def __getitem__(self, seed: int) -> Example:
        scan = self.scan(seed, self.brains)
        return self.model.example(scan.short, scan.odfs, scan.fods)

    def scan(self, seed: int, brains: int) -> TrainingScan:
        """Of one of the first so many brains."""
        brain = seed % brains
        if brain not in self._windows:
            self._windows[brain] = draw_window(brain, self.size, self.model.radius_factor.device)
        return draw_scan(self._windows[brain], seed)


def pretrain(
    architecture: Architecture,
    schedule: Schedule,
    device: torch.device,
    *,
    scans: int,
    brains: int,
    size: int,
    held_out: int,
) -> tuple[OdfGlow, ModelCard]:
    model = OdfGlow(architecture, schedule.seed).to(device)
    seeds = range(HELD_OUT_SEEDS, HELD_OUT_SEEDS + held_out)
    unseen = [draw_scan(draw_window(seed, size, device), seed) for seed in seeds]
    validation = [model.example(scan.short, scan.odfs, scan.fods) for scan in unseen]
    simulation = Simulation(model, scans, brains, size)
    trainer = Trainer(model, simulation, validation, schedule, OPTIMIZER)
    trainer.standardize()
    trainer.run("Pretraining")
    further = (simulation.scan(scans + number, 2 * held_out) for number in range(8 * held_out))
    fit_radius(model, further, schedule.steps // 2)
    made = [(generate(model, scan.short), scan) for scan in unseen]
    calibrate(model, [(each, scan, scan.white_matter) for each, scan in made])
    model.radius_correction.margin.fill_(REAL_MARGIN)
    card = ModelCard(
        architecture=architecture,
        schedule=schedule,
        odf_kinds=("csa", "shore"),
        target="CSA for one shell and SHORE for several, simulated",
        scans=(),
        traits=tuple(
            Traits.of(scan.short.tensors, scan.short.mask, each.log_likelihood)
            for each, scan in made
        ),
        history=tuple(trainer.history),
    )
    return model, card


def fit_radius(model: OdfGlow, scans: Iterable[TrainingScan], steps: int) -> None:
    """On further scans, of which every sixth is given as tensors alone."""
    cues, needed = [], []
    for number, scan in enumerate(scans):
        short = scan.short if number % 6 else replace(scan.short, signal=None)
        made = generate(model, short, fibres=False)
        cues.append(radius_cues(short, made.odfs, made.spread))
        needed.append(odf_distance(made.odfs, scan.odfs) / made.spread)
    model.radius_correction.fit(torch.cat(cues), torch.cat(needed).clamp_min(1e-3), steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_file", type=Path)
    parser.add_argument("--steps", type=int, default=8400)
    parser.add_argument("--scans", type=int, default=4200)
    parser.add_argument("--brains", type=int, default=560)
    parser.add_argument("--held-out", type=int, default=96, help="scans, each of a further brain")
    parser.add_argument("--window", type=int, default=16, help="voxels a side")
    parser.add_argument("--patches", type=int, default=3)
    parser.add_argument("--patch-size", type=int, default=12)
    options = parser.parse_args()
    schedule = Schedule(
        steps=options.steps,
        patches=options.patches,
        patch_size=options.patch_size,
        learning_rate=4e-3,
        pool=96,
    )
    model, card = pretrain(
        DEFAULT_ARCHITECTURE,
        schedule,
        torch.device("cuda" if torch.cuda.is_available() else "cpu"),
        scans=options.scans,
        brains=options.brains,
        size=options.window,
        held_out=options.held_out,
    )
    save_model(options.model_file, model, card)
    print(*card.history, sep="\n")


if __name__ == "__main__":
    main()
