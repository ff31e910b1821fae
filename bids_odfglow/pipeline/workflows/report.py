"""The workflows that write the pages and the methods."""

from pathlib import Path

from nipype import Workflow

from bids_odfglow.pipeline.engine.graph import Graph
from bids_odfglow.pipeline.engine.resources import memory_gb_for
from bids_odfglow.pipeline.workflows.participant import ODF_VALUES_A_VOXEL
from bids_odfglow.steps.report import report_group, report_methods, report_participant


def init_page_wf(out: Path, label: str, *, voxels: int = 0, name: str = "page_wf") -> Workflow:
    """A participant's page. Inputs: `participant` and `choices`. Outputs: `report`."""
    graph = Graph(name, ("participant", "choices"), out)
    report = graph.step(
        report_participant,
        owner=f"sub-{label}",
        mem_gb=memory_gb_for(voxels * ODF_VALUES_A_VOXEL),
        participant=graph["participant"],
        choices=graph["choices"],
    )
    return graph.workflow(report=report)


def init_group_page_wf(out: Path, *, name: str = "group_page_wf") -> Workflow:
    """Inputs: `study`. Outputs: `report`."""
    graph = Graph(name, ("study",), out)
    return graph.workflow(report=graph.step(report_group, owner="study", study=graph["study"]))


def init_methods_wf(out: Path, *, name: str = "methods_wf") -> Workflow:
    """Inputs: `participants`, `choices`, and the group `test` or None. Outputs: `report`."""
    graph = Graph(name, ("participants", "choices", "test"), out)
    report = graph.step(
        report_methods,
        owner="study",
        participants=graph["participants"],
        choices=graph["choices"],
        test=graph["test"],
    )
    return graph.workflow(report=report)
