"""The workflows that learn from long scans: the flow, and the baselines beside it."""

from pathlib import Path

from nipype import Workflow

from bids_odfglow.models.recipe import Recipe, values_in_training
from bids_odfglow.pipeline.engine.graph import Graph
from bids_odfglow.pipeline.engine.resources import memory_gb_for
from bids_odfglow.pipeline.workflows.participant import ODF_VALUES_A_VOXEL
from bids_odfglow.steps.model import baselines
from bids_odfglow.steps.model.train import train_model

_NETWORK_GB = 1.0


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


def init_ridge_wf(
    out: Path, fold: int, scans: int, *, voxels: int = 0, name: str = "ridge_wf"
) -> Workflow:
    """Fit the ridge baseline, and score it.

    Inputs: `training`, and the fits of so many `scans` in `tested`. Outputs: `accuracies`.
    """
    graph = Graph(name, ("training", "tested"), out)
    mem_gb = memory_gb_for(voxels * ODF_VALUES_A_VOXEL)
    ridge = graph.step(
        baselines.train_ridge,
        name=f"ridge_{fold}",
        owner="study",
        mem_gb=mem_gb,
        training=graph["training"],
        fold=fold,
    )
    scores = (
        graph.step(baselines.evaluate_ridge, mem_gb=mem_gb, fits=graph["tested"][n], baseline=ridge)
        for n in range(scans)
    )
    return graph.workflow(accuracies=graph.gather("accuracies", scores))


def init_population_wf(
    out: Path,
    fold: int,
    scans: int,
    *,
    voxels: int = 0,
    work: Path | None = None,
    name: str = "population_wf",
) -> Workflow:
    """Average references on the template, and score that mean as a prediction.

    Inputs: `template`; `training`, in pairs of fits and their registration; and `tested` and
    `registered`, of so many `scans`. Outputs: `accuracies`.
    """
    graph = Graph(name, ("template", "training", "tested", "registered"), out, work)
    mem_gb = memory_gb_for(voxels * ODF_VALUES_A_VOXEL)
    mean = graph.step(
        baselines.average_references,
        name=f"population_{fold}",
        owner="study",
        mem_gb=mem_gb,
        training=graph["training"],
        template=graph["template"],
        fold=fold,
    )
    scores = (
        graph.step(
            baselines.evaluate_population,
            mem_gb=mem_gb,
            fits=graph["tested"][n],
            registered=graph["registered"][n],
            template=graph["template"],
            baseline=mean,
        )
        for n in range(scans)
    )
    return graph.workflow(accuracies=graph.gather("accuracies", scores))
