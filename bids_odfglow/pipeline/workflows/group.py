"""The workflow from a cohort's fits to its p-maps, mean ODFs and IoU."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nipype import Node, Workflow
from nipype.interfaces.utility import Merge

from bids_odfglow.geometry.odf import ROOT_SPHERE
from bids_odfglow.io.derivatives.group import group_folder
from bids_odfglow.io.derivatives.receipts import Receipt
from bids_odfglow.io.formats.images import read_mask
from bids_odfglow.pipeline.cohort import Cohort
from bids_odfglow.pipeline.engine.nodes import Context, Step, step_node
from bids_odfglow.pipeline.engine.resources import memory_gb_for
from bids_odfglow.pipeline.workflows.template import init_template_wf
from bids_odfglow.records.measures import MEASURES, ODF
from bids_odfglow.records.scans import ScanName
from bids_odfglow.records.template import CommonSpace
from bids_odfglow.settings import Settings
from bids_odfglow.steps.group.compare import CHANCE_PERMUTATIONS, compare_groups
from bids_odfglow.steps.group.means import average_groups
from bids_odfglow.steps.group.overlap import tabulate_overlap
from bids_odfglow.steps.group.split_half import compare_halves, normalize_halves

COLUMN_INPUTS = "grounds"
"""The receipt of what a column's maps rest on: its cohort, mask, template and warps."""

_VALUES_A_HALVED_VOXEL = 600
_TEST_SETTINGS = ("permutations", "random_seed", "smooth_fwhm", "sloppy")


def init_group_wf(
    settings: Settings, context: Context, cohort: Cohort, name: str = "group_wf"
) -> Workflow:
    """The template, which columns with the same cohort share, and then this column's steps."""
    workflow, folder = Workflow(name), group_folder(context.out, settings.group_by)
    points_folder, kept = context.work / "group" / "points", context.work / "group" / _owner(folder)
    template_wf = init_template_wf(
        context,
        cohort.fits,
        cohort.generated,
        folder=context.out / "group" / "template",
        points_folder=points_folder,
        smooth_fwhm=settings.smooth_fwhm,
        sloppy=settings.sloppy,
    )
    voxels = int(read_mask(cohort.fits[0].scan.mask).sum())

    def add(step: Callable[..., object], name: str, part: Any = (), **options: Any) -> Node:
        node = step_node(step, context, name=name, **{"owner": _owner(folder), **options})
        space = ("outputnode.space", *part) if part else "outputnode.space"
        workflow.connect(template_wf, space, node, "space")
        return node

    def gather(nodes: Sequence[Node], target: Node, field: str) -> None:
        merge = Node(Merge(len(nodes)), name=field, run_without_submitting=True)
        for number, node in enumerate(nodes, 1):
            workflow.connect(node, "result", merge, f"in{number}")
        workflow.connect(merge, "out", target, field)

    threads = context.resources.threads_for(voxels * len(cohort.fits) * ROOT_SPHERE.size // 4)
    common = {"contrast": cohort.contrast, "threads": threads}
    testing = {
        "mem_gb": memory_gb_for(voxels * CHANCE_PERMUTATIONS, copies=2),
        "gpu": True,
    }
    with_iou = "reference" in cohort.measures
    tests = [
        add(
            compare_groups,
            f"compare_{measure}",
            measure=measure,
            seed=settings.random_seed,
            atlas=settings.atlas,
            folder=folder,
            findings_folder=kept if with_iou else None,
            **common,
            **testing,
        )
        for measure in cohort.measures
    ]
    time = settings.diffusion_time if settings.group_mean == "diffusion" else None
    for measure in cohort.measures:
        if MEASURES[measure].kind is ODF:
            means = {"measure": measure, "diffusion_time": time, "folder": folder, **common}
            add(average_groups, f"average_{measure}", seed=settings.random_seed, **means)
    if with_iou:
        overlap = add(tabulate_overlap, "overlap", seed=settings.random_seed, folder=folder)
        gather(tests, overlap, "tested")
    if cohort.split_half:
        halves = [
            add(
                normalize_halves,
                f"normalize_halves_{fits.scan.name}",
                part=(_space_of_one, fits.scan.name),
                owner=fits.scan.name,
                mem_gb=memory_gb_for(voxels * _VALUES_A_HALVED_VOXEL),
                fits=fits,
                folder=points_folder,
            )
            for fits in cohort.fits
        ]
        compared = add(compare_halves, "compare_halves", folder=kept, **common, **testing)
        gather(halves, compared, "halves")
        workflow.connect(compared, "result", overlap, "halves")
    return workflow


def _space_of_one(space: "CommonSpace", name: "ScanName") -> "CommonSpace":
    """A scan's receipt would otherwise check every other scan's files. Nipype runs this bare."""
    from dataclasses import replace

    own = tuple(each for each in space.registered if each.name == name)
    return replace(space, registered=own, normalized=())


def withdraw_stale(
    settings: Settings, context: Context, cohort: Cohort, workflow: Workflow
) -> None:
    """Delete what earlier runs made of this column by other steps, or for another test.

    A run that stops half way then leaves no mix of two tests.
    """
    test = column_receipt(settings, context, "test")
    arguments = {
        "scans": (cohort.contrast, cohort.fits, cohort.generated),
        "settings": [getattr(settings, name) for name in _TEST_SETTINGS],
    }
    current = set()
    if test.recall(arguments, bool):
        interfaces = (node.interface for node in workflow._get_all_nodes())
        current = {each.receipt for each in interfaces if isinstance(each, Step)}
        current |= {test, column_receipt(settings, context, COLUMN_INPUTS)}
    for path in test.path.parent.glob("*.json"):
        if (receipt := column_receipt(settings, context, path.stem)) not in current:
            receipt.withdraw()
    test.sign(arguments, True, test.fingerprint(arguments))


def column_receipt(settings: Settings, context: Context, step: str) -> Receipt:
    return Receipt(context.out, _owner(group_folder(context.out, settings.group_by)), step)


def _owner(folder: Path) -> str:
    return f"group-{folder.name}"
