"""The workflows that put the flow beside baselines that learn from the same folds."""

from collections.abc import Callable, Sequence
from typing import Any

from nipype import Node, Workflow

from bids_odfglow.pipeline.engine.nodes import Context, node_name, step_node
from bids_odfglow.pipeline.workflows.participant import scan_memory_gb
from bids_odfglow.records.scans import Accuracy, Fits
from bids_odfglow.records.template import CommonSpace
from bids_odfglow.settings import Settings
from bids_odfglow.steps.group.identity import measure_identity
from bids_odfglow.steps.model import baselines

BaselineFolds = dict[int, tuple[list[Fits], list[Fits]]]
"""Each fold's training scans, and the scans on which it is scored."""


def init_ridge_wf(context: Context, folds: BaselineFolds) -> Workflow:
    workflow = Workflow("ridge_wf")
    for fold, (training, tested) in folds.items():
        train = step_node(
            baselines.train_ridge,
            context,
            name=f"ridge_{fold}",
            mem_gb=scan_memory_gb(training[0]),
            training=_first(training, baselines.RIDGE_SCANS),
            fold=fold,
        )
        for fits in tested:
            _score(workflow, context, train, baselines.evaluate_ridge, fits)
    return workflow


def init_population_wf(
    settings: Settings, context: Context, space: CommonSpace, folds: BaselineFolds
) -> Workflow:
    """The population mean and the identity matrix, for the scans that are on the template."""
    workflow = Workflow("population_wf")
    registered = {each.name: each for each in space.registered}
    for fold, scans in folds.items():
        training, tested = ([x for x in part if x.scan.name in registered] for part in scans)
        if not training:
            continue
        chosen = _first(training, baselines.POPULATION_SCANS)
        average = step_node(
            baselines.average_references,
            context,
            name=f"population_{fold}",
            mem_gb=scan_memory_gb(training[0]),
            training=tuple((fits, registered[fits.scan.name]) for fits in chosen),
            template=space.template,
            fold=fold,
        )
        for fits in tested:
            place = {"registered": registered[fits.scan.name], "template": space.template}
            _score(workflow, context, average, baselines.evaluate_population, fits, **place)
    scans_with_both = tuple(
        x for x in space.normalized if {"reference", "generated"} <= x.points.keys()
    )
    if len(scans_with_both) > 1:
        seed = settings.random_seed
        workflow.add_nodes([step_node(measure_identity, context, scans=scans_with_both, seed=seed)])
    return workflow


def _first(scans: Sequence[Fits], count: int) -> tuple[Fits, ...]:
    """By content, which is as good as at random and does not depend on labels."""
    return tuple(sorted(scans, key=lambda fits: fits.scan.source_hashes)[:count])


def _score(
    workflow: Workflow,
    context: Context,
    baseline: Node,
    step: Callable[..., Accuracy],
    fits: Fits,
    **inputs: Any,
) -> None:
    name = fits.scan.name
    node = step_node(step, context, owner=name, mem_gb=scan_memory_gb(fits), fits=fits, **inputs)
    # Names must differ within a workflow; the receipt keeps the step's own.
    node.name = node._id = f"{node_name(name)}_{node.name}"
    workflow.connect(baseline, "result", node, "baseline")
