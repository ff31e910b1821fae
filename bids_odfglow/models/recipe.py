"""How a model is trained on a given amount of data, and what its card then says."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.gradients import GradientTable, Indices
from bids_odfglow.diffusion.novelty import Traits
from bids_odfglow.diffusion.odf import reference_model
from bids_odfglow.diffusion.pairs import Pair, fit_pair, reference_of
from bids_odfglow.diffusion.short_scan import draw_short_scan
from bids_odfglow.errors import SettingsError
from bids_odfglow.flow.learning import NOISIER_DRAWS, VALIDATION_SCANS, Learner, TrainingScan
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.presets import PAPER_SCHEDULE, PRESETS, Schedule
from bids_odfglow.geometry.harmonics import harmonics
from bids_odfglow.io.formats.models import ModelCard, load_model, model_name, read_card
from bids_odfglow.settings import Preset, ReferenceVolumes
from bids_odfglow.simulate.signal import with_noise

_VOXELS_IN_MEMORY = 12_000_000
_VOXELS_ENOUGH_WITHOUT_DRAWS = 2_000_000
_MOST_DRAWS = 16
_VOXELS_FOR_MORE_STEPS = 200_000
_MOST_STEPS = 20_000
_GRID_PER_BRAIN = 3
_EXAMPLE_VALUES, _VALIDATION_VALUES, _READING_VALUES = 40, 90, 200
"""For each brain voxel."""


@dataclass(frozen=True)
class Recipe:
    """How a model is to be trained."""

    preset: Preset
    start: Path | None
    """The model file to fine-tune."""
    steps: int | None
    reference_volumes: ReferenceVolumes
    seed: int

    def __post_init__(self) -> None:
        if self.steps is not None and self.steps < 1:
            raise SettingsError(f"training needs at least 1 step, not {self.steps}")
        if self.preset == "paper" and self.start and not read_card(self.start).architecture.resize:
            raise SettingsError(f"--preset paper does not fit the model {model_name(self.start)}")


Seen = tuple[tuple[str, ...], GradientTable, Sequence[int]]
"""A training scan's content hashes, its table, and the volumes of its short scan."""


def start_learning(
    recipe: Recipe,
    load: Callable[[int, int], TrainingScan],
    scans: int,
    voxels: int,
    device: torch.device,
) -> Learner:
    """A learner for so many scans, which have `voxels` brain voxels between them."""
    if recipe.start is None:
        model = OdfGlow(PRESETS[recipe.preset][0], recipe.seed).to(device)
    else:
        model, _ = load_model(recipe.start, device)
    schedule = _schedule(model, recipe, voxels, scans)
    draws = min(_MOST_DRAWS, schedule.pool // scans, _VOXELS_ENOUGH_WITHOUT_DRAWS // voxels)
    learner = Learner(model, load, scans, max(1, draws), schedule)
    if recipe.start is None:
        learner.trainer.standardize()
    return learner


def values_in_training(grid_voxels: int, scans: int) -> int:
    """The most numbers held at once: the examples, the validation scans, and one being read."""
    voxels = grid_voxels // _GRID_PER_BRAIN
    drawn = min(_MOST_DRAWS * scans * voxels, _VOXELS_ENOUGH_WITHOUT_DRAWS)
    examples = min(max(scans * voxels, drawn), _VOXELS_IN_MEMORY)
    validating = min(scans, VALIDATION_SCANS) * voxels
    return _EXAMPLE_VALUES * examples + _VALIDATION_VALUES * validating + _READING_VALUES * voxels


def varied_pair(
    signal: Tensor, table: GradientTable, short: Indices, recipe: Recipe, number: int, draw: int
) -> Pair:
    """A further example from one scan: the same with more noise, or another short scan of it."""
    seed = int(np.random.default_rng([recipe.seed, number, draw]).integers(2**62))
    if draw in NOISIER_DRAWS:
        added = _noise_level(signal, table) * math.sqrt(NOISIER_DRAWS[draw] ** 2 - 1)
        signal = with_noise(signal, 1 / max(added, 1e-12), torch.Generator().manual_seed(seed))
    else:
        short = draw_short_scan(table, int(table.weighted[short].sum()), seed)
    return fit_pair(signal, table, short, recipe.reference_volumes)


def _noise_level(signal: Tensor, table: GradientTable) -> float:
    """The typical voxel's scatter about a smooth function of direction, in the fullest shell."""
    shell = max(table.shells(), key=len)
    basis = harmonics(torch.from_numpy(table.directions[shell]), 4 if len(shell) > 20 else 2)
    unexplained = torch.linalg.svd(basis).U[:, basis.shape[1] :].to(signal)
    return float((signal[:, shell] @ unexplained).square().mean(1).sqrt().median().nan_to_num())


def finish_learning(learner: Learner, recipe: Recipe, scans: Sequence[Seen]) -> ModelCard:
    """Calibrate a trained model, and describe it."""
    generations = zip(learner.held_out, learner.calibrate(), strict=True)
    hashes = {digest for digests, _, _ in scans for digest in digests}
    return ModelCard(
        architecture=learner.model.architecture,
        schedule=learner.trainer.schedule,
        target=" and ".join(sorted({_target(recipe, table, short) for _, table, short in scans})),
        scans=tuple(sorted(hashes.union(read_card(recipe.start).scans if recipe.start else ()))),
        traits=tuple(Traits.of(s.tensors, s.mask, made.log_likelihood) for s, made in generations),
        history=tuple(learner.trainer.history),
        started_from=None if recipe.start is None else model_name(recipe.start),
    )


def _schedule(model: OdfGlow, recipe: Recipe, voxels: int, scans: int) -> Schedule:
    """More data earns more steps, by its square root."""
    base = PAPER_SCHEDULE if model.architecture.resize else Schedule()
    growth = max(1.0, math.sqrt(voxels / _VOXELS_FOR_MORE_STEPS))
    return replace(
        base,
        steps=recipe.steps or min(_MOST_STEPS, round(base.steps * growth)),
        pool=max(2, min(base.pool, _VOXELS_IN_MEMORY * scans // voxels)),
        seed=recipe.seed,
    )


def _target(recipe: Recipe, table: GradientTable, short: Sequence[int]) -> str:
    table = table[reference_of(table, np.array(short), recipe.reference_volumes)]
    b_values = (f"{round(np.median(table.bvals[shell]), -2):.0f}" for shell in table.shells())
    return f"{reference_model(table).upper()} at b={'/'.join(b_values)}"
