"""The workflow that trains the flow: a model for each fold, or one to reuse."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from nipype import Node, Workflow

from bids_odfglow.flow.learning import VALIDATION_SCANS
from bids_odfglow.io.formats.images import read_header
from bids_odfglow.io.formats.models import PRETRAINED
from bids_odfglow.models.recipe import Recipe, values_in_training
from bids_odfglow.pipeline.engine.nodes import Context, step_node
from bids_odfglow.pipeline.engine.resources import memory_gb_for
from bids_odfglow.records.scans import Fits
from bids_odfglow.settings import Settings
from bids_odfglow.steps.model.train import train_model

_NETWORK_GB = 1.0


def named_model(settings: Settings) -> Path | None:
    """The file that --model names. `auto` gives the pretrained one."""
    if settings.model == "none":
        return None
    return PRETRAINED if settings.model in ("auto", "pretrained") else Path(settings.model)


def training_recipe(settings: Settings) -> Recipe:
    """At the train level, --model names the starting point."""
    start = (
        None if (settings.model, settings.preset) == ("auto", "paper") else named_model(settings)
    )
    return Recipe(
        settings.preset,
        start,
        settings.train_steps,
        settings.reference_volumes,
        settings.random_seed,
        settings.model_input,
    )


def train_node(
    settings: Settings, context: Context, training: Sequence[Fits], fold: int | None
) -> Node:
    alone = settings.level == "train" or settings.test_fraction is not None
    sample = training[:VALIDATION_SCANS]
    grid = max((math.prod(read_header(fits.scan.mask).shape) for fits in sample), default=0)
    return step_node(
        train_model,
        context,
        name="train_model" if fold is None else f"train_fold_{fold}",
        threads=context.resources.threads_among(1 if alone else settings.folds),
        mem_gb=_NETWORK_GB + memory_gb_for(values_in_training(grid, len(training))),
        gpu=True,
        training=tuple(training),
        recipe=training_recipe(settings),
        fold=fold,
    )


def init_train_wf(
    settings: Settings, context: Context, training: Mapping[int | None, Sequence[Fits]]
) -> Workflow:
    """One model for each fold, or the reusable one for the key None."""
    workflow = Workflow("train_wf")
    workflow.add_nodes(
        [train_node(settings, context, fits, fold) for fold, fits in training.items()]
    )
    return workflow
