"""The workflows that each scan goes through."""

import math
from collections.abc import Iterable
from pathlib import Path

from nipype import Node, Workflow

from bids_odfglow.diffusion.short_scan import Draw
from bids_odfglow.io.formats.images import read_header
from bids_odfglow.pipeline.engine.nodes import Context, node_name, step_node
from bids_odfglow.pipeline.engine.resources import memory_gb_for
from bids_odfglow.pipeline.plan import Planned
from bids_odfglow.records.scans import Fits
from bids_odfglow.settings import Settings
from bids_odfglow.steps.model.generate import generate_scan
from bids_odfglow.steps.participant.evaluate import evaluate_scan
from bids_odfglow.steps.participant.fit import fit_scan
from bids_odfglow.steps.participant.preprocess import preprocess_scan

_ODF_VALUES_A_VOXEL = 100


def side_by_side(name: str, workflows: Iterable[Workflow]) -> Workflow:
    together = Workflow(name)
    together.add_nodes(list(workflows))
    return together


def init_fit_wf(
    settings: Settings,
    context: Context,
    planned: Planned,
    draw: Draw | None,
    correction: str,
) -> Workflow:
    """Raw runs -> a corrected scan -> tensors and the reference ODF."""
    threads = context.resources.threads_for(planned.values)
    fit = step_node(
        fit_scan,
        context,
        owner=planned.name,
        threads=threads,
        mem_gb=memory_gb_for(planned.values, 0.8),
        draw=draw,
        reference_volumes=settings.reference_volumes,
    )
    workflow = Workflow(f"{node_name(planned.name)}_wf")
    preprocess = _preprocess_node(settings, context, planned, correction, threads)
    workflow.connect(preprocess, "result", fit, "scan")
    return workflow


def _preprocess_node(
    settings: Settings, context: Context, planned: Planned, correction: str, threads: int
) -> Node:
    return step_node(
        preprocess_scan,
        context,
        owner=planned.name,
        threads=threads,
        mem_gb=memory_gb_for(planned.values, 1.3 if correction == "none" else 3),
        gpu=correction != "none",
        scan=planned.scan,
        b0_threshold=settings.b0_threshold,
        trust_gradients=settings.trust_gradients,
        correction=correction,
    )


def init_generate_wf(
    settings: Settings, context: Context, fits: Fits, model_file: Path, fold: int | None
) -> Workflow:
    """Short tensors -> generated ODFs -> their accuracy, where there is a reference."""
    values = _odf_values(fits)
    threads = context.resources.threads_for(values)
    generate = step_node(
        generate_scan,
        context,
        owner=fits.scan.name,
        threads=threads,
        mem_gb=memory_gb_for(values),
        gpu=True,
        fits=fits,
        model_file=model_file,
        model_input=settings.model_input,
        fold=fold,
        samples=settings.samples,
        temperature=settings.temperature,
        seed=settings.random_seed,
    )
    workflow = Workflow(f"{node_name(fits.scan.name)}_wf")
    workflow.add_nodes([generate])
    if fits.reference is not None:
        evaluate = step_node(
            evaluate_scan,
            context,
            owner=fits.scan.name,
            threads=threads,
            mem_gb=memory_gb_for(values),
        )
        workflow.connect(generate, "result", evaluate, "generated")
    return workflow


def scan_memory_gb(fits: Fits) -> float:
    """For a step that holds a few ODF fields of one scan."""
    return memory_gb_for(_odf_values(fits))


def _odf_values(fits: Fits) -> int:
    return math.prod(read_header(fits.scan.mask).shape) * _ODF_VALUES_A_VOXEL
