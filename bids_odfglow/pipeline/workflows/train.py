"""The workflows that learn from long scans: the flow, and the baselines beside it."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

from nipype import Workflow

from bids_odfglow.models.recipe import Recipe, values_in_training
from bids_odfglow.pipeline.engine.graph import Graph
from bids_odfglow.pipeline.engine.resources import memory_gb_for
from bids_odfglow.pipeline.workflows.participant import ODF_VALUES_A_VOXEL
from bids_odfglow.steps.model import baselines
from bids_odfglow.steps.model.train import train_model

_NETWORK_GB = 1.0
_BASELINES: dict[str, Any] = {
    "ridge": (baselines.train_ridge, baselines.evaluate_ridge),
    "population": (baselines.average_references, baselines.evaluate_population),
}


def init_train_wf(
    out: Path,
    recipe: Recipe,
    *,
    fold: int | None = None,
    scans: int = 1,
    voxels: int = 0,
    work: Path | None = None,
    gpu: bool = False,
    threads: int = 1,
    name: str = "train_wf",
) -> Workflow:
    """Train a fold's model or, without a fold, one to reuse.

    Inputs: `training`, the fits of so many long `scans`. Outputs: the record `model`.
    """
    graph = Graph(name, ("training",), out, work, gpu)
    model = graph.step(
        train_model,
        name="train_model" if fold is None else f"train_fold_{fold}",
        owner="study",
        threads=threads,
        mem_gb=_NETWORK_GB + memory_gb_for(values_in_training(voxels, scans)),
        gpu_use="throughout",
        training=graph["training"],
        recipe=recipe,
        fold=fold,
    )
    return graph.workflow(model=model)


def init_baseline_wf(
    out: Path,
    method: Literal["ridge", "population"],
    fold: int,
    scans: int,
    *,
    voxels: int = 0,
    work: Path | None = None,
    name: str = "baseline_wf",
) -> Workflow:
    """Learn a baseline from the fits in `training`, and score it on so many `scans` in `tested`.

    The population mean also needs the `template`, and their warps in `registered`; its `training`
    has pairs of fits and warps. Outputs: `accuracies`.
    """
    graph = Graph(name, ("training", "tested", "template", "registered"), out, work)
    step, scores = partial(graph.step, mem_gb=memory_gb_for(voxels * ODF_VALUES_A_VOXEL)), []
    learn, score = _BASELINES[method]
    if method == "population":
        step = partial(step, template=graph["template"])
    name = f"{method}_{fold}"
    learned = step(learn, name=name, owner="study", training=graph["training"], fold=fold)
    for n in range(scans):
        warp: Any = {"registered": graph["registered"][n]} if method == "population" else {}
        scores.append(step(score, fits=graph["tested"][n], baseline=learned, **warp))
    return graph.workflow(accuracies=graph.gather("accuracies", scores))
