"""From long scans' fits to a model file."""

import hashlib
import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bids_odfglow import __version__
from bids_odfglow.diffusion.accuracy import white_matter
from bids_odfglow.diffusion.novelty import Traits
from bids_odfglow.diffusion.odf import reference_model
from bids_odfglow.diffusion.short_scan import draw_short_scan
from bids_odfglow.flow.learning import Learner, TrainingScan
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.presets import PAPER_SCHEDULE, PRESETS, Schedule
from bids_odfglow.flow.training import Trainer
from bids_odfglow.io.files import content_hash, replacing
from bids_odfglow.io.gradients import preprocessed_table
from bids_odfglow.io.images import read_header, read_mask, read_voxels
from bids_odfglow.io.models import PRETRAINED, ModelCard, load_model, save_model
from bids_odfglow.io.records import Fits, Trained
from bids_odfglow.settings import Preset, ReferenceVolumes
from bids_odfglow.steps.fit import fit_pair

_CHECKPOINT_SECONDS = 30
_VOXELS_IN_MEMORY = 12_000_000
_VOXELS_ENOUGH_WITHOUT_DRAWS = 2_000_000
_MOST_DRAWS = 16
_VOXELS_FOR_MORE_STEPS = 200_000
_MOST_STEPS = 20_000


@dataclass(frozen=True)
class Recipe:
    """How a model is to be trained."""

    preset: Preset
    start: Path | None
    """The model file to fine-tune."""
    steps: int | None
    reference_volumes: ReferenceVolumes
    seed: int


def train_model(
    training: tuple[Fits, ...],
    recipe: Recipe,
    fold: int | None,
    out: Path,
    work: Path,
    device: torch.device,
) -> Trained:
    """Train a fold's model, or the reusable one, resuming from a checkpoint if there is one."""
    name = "model" if fold is None else f"fold-{fold}"
    # By content, so that neither labels nor the order of files decide anything.
    scans = sorted(training, key=lambda fits: fits.scan.source_hashes)
    if recipe.start is None:
        model, parent = OdfGlow(PRESETS[recipe.preset][0], recipe.seed).to(device), None
    else:
        model, parent = load_model(recipe.start, device)
    voxels = sum(int(read_mask(fits.scan.mask).sum()) for fits in scans)
    schedule = _schedule(model, recipe, voxels, len(scans))
    draws = min(_MOST_DRAWS, schedule.pool // len(scans), _VOXELS_ENOUGH_WITHOUT_DRAWS // voxels)
    learner = Learner(model, scan_loader(scans, recipe), len(scans), max(1, draws), schedule)

    checkpoint = work / "checkpoints" / f"{name}-{_identity(scans, recipe, schedule)}.pt"
    if checkpoint.exists():
        learner.trainer.load_state_dict(torch.load(checkpoint, device, weights_only=True))
    elif parent is None:
        learner.trainer.standardize()
    with _checkpointing(learner.trainer, checkpoint) as after_step:
        learner.trainer.run(f"Training {name}", after_step)

    generations = zip(learner.held_out, learner.calibrate(), strict=True)
    hashes = {digest for fits in scans for digest in fits.scan.source_hashes}
    card = ModelCard(
        architecture=model.architecture,
        schedule=schedule,
        target=" and ".join(sorted({_target(fits) for fits in scans})),
        scans=tuple(sorted(hashes.union(parent.scans if parent else ()))),
        traits=tuple(Traits.of(s.tensors, s.mask, made.log_likelihood) for s, made in generations),
        history=tuple(learner.trainer.history),
        started_from=None if recipe.start is None else model_name(recipe.start),
    )
    path = save_model(out / "models" / f"{name}.safetensors", model, card)
    checkpoint.unlink(missing_ok=True)
    return Trained(path, fold)


def model_name(path: Path) -> str:
    return "pretrained" if path == PRETRAINED else path.name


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


def scan_loader(scans: Sequence[Fits], recipe: Recipe) -> Callable[[int, int], TrainingScan]:
    """`Learner`'s source of scans. A further draw is another short scan, and what it leaves."""

    @lru_cache(maxsize=1)
    def signal_of(number: int) -> Tensor:
        return read_voxels(scans[number].scan.dwi, read_mask(scans[number].scan.mask))

    def load(number: int, draw: int) -> TrainingScan:
        fits = scans[number]
        assert fits.reference is not None, "only long scans are trained on"
        mask = read_mask(fits.scan.mask)
        if draw:
            table = preprocessed_table(fits.scan)
            directions = int(table.weighted[list(fits.short_volumes)].sum())
            seed = int(np.random.default_rng([recipe.seed, number, draw]).integers(2**62))
            short = draw_short_scan(table, directions, seed)
            pair = fit_pair(signal_of(number), table, short, recipe.reference_volumes)
            tensors, odfs = pair.tensors, pair.reference
        else:
            tensors, odfs = (read_voxels(x.path, mask) for x in (fits.short_tensor, fits.reference))
        white = white_matter(mask, read_voxels(fits.fa.path, mask)[:, 0])
        return TrainingScan(tensors, odfs, mask, read_header(fits.scan.mask).affine, white)

    return load


def _target(fits: Fits) -> str:
    table = preprocessed_table(fits.scan)
    b_values = (f"{round(np.median(table.bvals[shell]), -2):.0f}" for shell in table.shells())
    return f"{reference_model(table).upper()} at b={'/'.join(b_values)}"


def _identity(scans: Sequence[Fits], recipe: Recipe, schedule: Schedule) -> str:
    """Equal only for runs that may share a checkpoint."""
    images = [image.path for fits in scans for image in (fits.short_tensor, fits.fa)]
    contents = [content_hash(path) for path in (*images, recipe.start) if path]
    described = repr((__version__, contents, replace(recipe, start=None), schedule))
    return hashlib.sha256(described.encode()).hexdigest()[:16]


@contextmanager
def _checkpointing(trainer: Trainer, path: Path) -> Iterator[Callable[[], None]]:
    """What to call after each step: it saves now and then, and before obeying a SIGTERM."""
    saved_at, terminated = time.monotonic(), False

    def note_termination(*_: object) -> None:
        nonlocal terminated
        terminated = True

    def after_step() -> None:
        nonlocal saved_at
        if terminated or time.monotonic() - saved_at > _CHECKPOINT_SECONDS:
            with replacing(path) as partial:
                torch.save(trainer.state_dict(), partial)
            saved_at = time.monotonic()
            if terminated:
                signal.signal(signal.SIGTERM, previous)
                signal.raise_signal(signal.SIGTERM)

    previous = signal.signal(signal.SIGTERM, note_termination)
    try:
        yield after_step
    finally:
        signal.signal(signal.SIGTERM, previous)
