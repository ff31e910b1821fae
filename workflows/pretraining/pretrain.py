"""Train the model that ships with bids-odfglow, on simulation alone.

    python workflows/pretraining/pretrain.py bids_odfglow/models/pretrained.safetensors

Each training scan is a window of a random brain, imaged twice: by a random short protocol, which
gives the tensors, and by an HCP-like one, which gives the SHORE ODFs to predict.
"""

import argparse
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch import Tensor
from torch.nn.functional import interpolate

from bids_odfglow.diffusion.accuracy import white_matter
from bids_odfglow.diffusion.novelty import Traits
from bids_odfglow.diffusion.odf import fit_shore
from bids_odfglow.diffusion.tensor import fit_tensors, fractional_anisotropy
from bids_odfglow.flow.generation import calibrate, generate
from bids_odfglow.flow.learning import TrainingScan
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.presets import Architecture, Schedule
from bids_odfglow.flow.training import Trainer
from bids_odfglow.geometry.harmonics import rotate_harmonics
from bids_odfglow.geometry.matrices import rotation
from bids_odfglow.io.formats.models import ModelCard, save_model
from bids_odfglow.simulate.anatomy import CENTRE, random_anatomy
from bids_odfglow.simulate.protocols import protocol_table
from bids_odfglow.simulate.signal import clean_signal, with_noise
from bids_odfglow.simulate.tissue import centred_grid, draw_tissue

VOXEL_MM = (1.25, 3.5)
B_VALUE = (700, 2500)
DIRECTIONS = (6, 64)
SNR = (8, 80)
TARGET_SNR = 40
FINENESS = (1.2, 2.0)
"""Real white matter turns within shorter distances than the simulator's, so brains are shrunk."""
WOBBLE_DEGREES = 5.0
"""The most by which each voxel's fibres stray at random from their bundle's course."""
HELD_OUT_SEEDS = 10**6
"""Validation and calibration use the seeds from here on."""


@dataclass(frozen=True)
class Imperfections:
    """What a scanner and a correction do to an image, beyond adding noise."""

    blur: tuple[float, ...]
    """The weight of each neighbour along each axis, as interpolation leaves it."""
    misalignment: float
    """The spread of each volume's residual shift, in voxels."""
    drift: float
    """The relative spread of each volume's intensity."""

    def acquire(self, clean: Tensor, snr: float, noise: torch.Generator) -> Tensor:
        """A noisy image (x, y, z, volumes), whose noise varies smoothly as a coil array's does."""
        volumes = clean.shape[-1]
        draws = torch.randn(4 * volumes + 27, generator=noise, device=clean.device)
        errors, coils = draws[:-27].view(4, volumes), draws[-27:].view(1, 1, 3, 3, 3)
        image = clean * (1 + self.drift * errors[3])
        for axis in range(3):
            slope = torch.gradient(clean, dim=axis)[0]
            image = image + self.misalignment * errors[axis] * slope
        level = interpolate(0.25 * coils, clean.shape[:3], mode="trilinear")[0, 0, ..., None].exp()
        image = with_noise(image / level, snr, noise) * level
        for axis, weight in enumerate(self.blur):
            image = image + weight * (image.roll(1, axis) + image.roll(-1, axis) - 2 * image)
        return image


def simulated_scan(seed: int, window: int, device: torch.device) -> TrainingScan:
    random = np.random.default_rng(seed)

    def log_uniform(low: float, high: float) -> float:
        return float(np.exp(random.uniform(np.log(low), np.log(high))))

    voxel = log_uniform(*VOXEL_MM) * random.uniform(*FINENESS)
    # Larger windows stay nearer the middle, so that every window is mostly brain.
    offset = Rotation.random(rng=random).apply([1, 0, 0]) * random.random() ** (1 / 3)
    centre = CENTRE + offset * max(15, 65 - voxel * window / 2)
    shape, affine = centred_grid(voxel, (window,) * 3, tuple(centre))
    if random.random() < 0.2:
        affine[2, 2] *= (thickness := random.uniform(1, 1.8))
        affine[2, 3] -= (thickness - 1) * voxel * (window - 1) / 2
    tissue = draw_tissue(random_anatomy(seed), shape, affine, device)
    noise = torch.Generator(device).manual_seed(seed)
    turns = torch.randn(len(tissue.fibres), 3, generator=noise, device=device)
    wobble = rotation(turns * np.radians(random.uniform(0, WOBBLE_DEGREES)), 3)
    tissue = replace(tissue, fibres=rotate_harmonics(tissue.fibres, wobble))
    # The blur wraps round, so the window's faces are left out.
    mask = torch.zeros_like(tissue.brain)
    mask[1:-1, 1:-1, 1:-1] = tissue.brain[1:-1, 1:-1, 1:-1]

    directions = round(log_uniform(*DIRECTIONS))
    b0s = int(random.integers(1, 2 + directions // 8))
    short = protocol_table(f"{b0s}x0,{directions}x{round(log_uniform(*B_VALUE))}", seed)
    long = protocol_table("hcp")
    blur = tuple(random.uniform(0, 0.2) * random.uniform(0.5, 1, 3) * (random.random() < 0.6))
    flawed = Imperfections(blur, random.uniform(0, 0.12), random.uniform(0, 0.015))
    short_image = flawed.acquire(
        tissue.image(clean_signal(tissue, short)), log_uniform(*SNR), noise
    )
    long_image = Imperfections(blur, 0, 0).acquire(
        tissue.image(clean_signal(tissue, long)), TARGET_SNR, noise
    )
    signal = long_image[mask]
    white = white_matter(mask, fractional_anisotropy(fit_tensors(signal, long)))
    tensors = fit_tensors(short_image[mask], short)
    return TrainingScan(tensors, fit_shore(signal, long), mask, affine, white)


def pretrain(
    architecture: Architecture,
    schedule: Schedule,
    training: list[TrainingScan],
    held_out: list[TrainingScan],
) -> tuple[OdfGlow, ModelCard]:
    model = OdfGlow(architecture, schedule.seed).to(training[0].tensors.device)
    examples = (
        [model.example(scan.tensors, scan.odfs, scan.mask, scan.affine) for scan in scans]
        for scans in (training, held_out)
    )
    trainer = Trainer(model, *examples, schedule)
    trainer.standardize()
    trainer.run("Pretraining")
    made = [(generate(model, scan.tensors, scan.mask, scan.affine), scan) for scan in held_out]
    calibrate(model, [(each, scan.odfs, scan.white_matter) for each, scan in made])
    card = ModelCard(
        architecture=architecture,
        schedule=schedule,
        target="SHORE at b=1000/2000/3000, simulated",
        scans=(),
        traits=tuple(
            Traits.of(scan.tensors, scan.mask, each.log_likelihood) for each, scan in made
        ),
        history=tuple(trainer.history),
    )
    return model, card


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model_file", type=Path)
    parser.add_argument("--scans", type=int, default=450)
    parser.add_argument("--window", type=int, default=20, help="voxels a side")
    parser.add_argument("--steps", type=int, default=4500)
    parser.add_argument("--patches", type=int, default=4)
    parser.add_argument("--patch-size", type=int, default=14)
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    held_out_seeds = range(HELD_OUT_SEEDS, HELD_OUT_SEEDS + max(1, options.scans // 15))
    training, held_out = (
        [simulated_scan(seed, options.window, device) for seed in seeds]
        for seeds in (range(options.scans), held_out_seeds)
    )
    schedule = Schedule(
        steps=options.steps,
        patches=options.patches,
        patch_size=options.patch_size,
        learning_rate=4e-3,
        augmented=1,
        pool=options.scans,
    )
    model, card = pretrain(Architecture(), schedule, training, held_out)
    save_model(options.model_file, model, card)
    print(*card.history, sep="\n")


if __name__ == "__main__":
    main()
