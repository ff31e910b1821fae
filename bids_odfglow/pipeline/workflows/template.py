"""The workflow that brings a cohort into one space."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from nipype import IdentityInterface, Node, Workflow
from nipype.interfaces.utility import Merge

from bids_odfglow.io.formats.images import read_header
from bids_odfglow.pipeline.engine.nodes import Context, step_node
from bids_odfglow.pipeline.engine.resources import memory_gb_for
from bids_odfglow.records.scans import Fits, Generated
from bids_odfglow.steps.group.normalize import gather_space, normalize_scan
from bids_odfglow.steps.group.template import find_coverage, make_template, register_scan

_VALUES_A_VOXEL = 60
"""What registering or normalising a scan holds at once, for each voxel of its grid."""
_VALUES_A_TEMPLATE_SCAN = 1_500_000
"""The coarse copy and warp that the template keeps of each scan."""


def init_template_wf(
    context: Context,
    fits: Sequence[Fits],
    generated: Sequence[Generated] = (),
    *,
    folder: Path,
    points_folder: Path,
    smooth_fwhm: float | None = None,
    sloppy: bool = False,
    name: str = "template_wf",
) -> Workflow:
    """Build the template in `folder`, and put each scan's measures in `points_folder`.

    `inputnode` holds `fits`, `smooth_fwhm` and `sloppy`, and `outputnode.space` is the
    `CommonSpace`.
    """
    workflow = Workflow(name)
    inputnode = Node(IdentityInterface(["fits", "smooth_fwhm", "sloppy"]), name="inputnode")
    inputnode.inputs.trait_set(fits=list(fits), smooth_fwhm=smooth_fwhm, sloppy=sloppy)
    outputnode = Node(IdentityInterface(["space"]), name="outputnode")
    values = _VALUES_A_VOXEL * max(math.prod(read_header(f.scan.mask).shape) for f in fits)

    template = step_node(
        make_template,
        context,
        threads=context.resources.threads_for(values),
        mem_gb=memory_gb_for(values + _VALUES_A_TEMPLATE_SCAN * len(fits)),
        gpu=True,
        folder=folder,
    )
    coverage = step_node(find_coverage, context, folder=folder)
    space = step_node(gather_space, context)
    registered = Node(Merge(len(fits)), name="registered", run_without_submitting=True)
    normalized = Node(Merge(len(fits)), name="normalized", run_without_submitting=True)
    workflow.connect([
        (inputnode, template, [("fits", "fits"), ("sloppy", "sloppy")]),
        (inputnode, space, [("smooth_fwhm", "smooth_fwhm")]),
        (template, coverage, [("result", "template")]),
        (template, space, [("result", "template")]),
        (registered, coverage, [("out", "registered")]),
        (registered, space, [("out", "registered")]),
        (coverage, space, [("result", "coverage")]),
        (normalized, space, [("out", "normalized")]),
        (space, outputnode, [("result", "space")]),
    ])  # fmt: skip

    def scan_node(step: Callable[..., object], scan: Fits, **inputs: Any) -> Node:
        return step_node(
            step,
            context,
            name=f"{step.__name__}_{scan.scan.name}",
            owner=scan.scan.name,
            mem_gb=memory_gb_for(values),
            fits=scan,
            **inputs,
        )

    odfs = {each.fits.scan.name: each for each in generated}
    for number, scan in enumerate(fits, 1):
        register = scan_node(register_scan, scan, folder=folder)
        odf = odfs.get(scan.scan.name)
        normalize = scan_node(normalize_scan, scan, generated=odf, folder=points_folder)
        workflow.connect([
            (inputnode, register, [("sloppy", "sloppy")]),
            (template, register, [("result", "template")]),
            (register, registered, [("result", f"in{number}")]),
            (inputnode, normalize, [("smooth_fwhm", "smooth_fwhm")]),
            (register, normalize, [("result", "registered")]),
            (coverage, normalize, [("result", "coverage")]),
            (normalize, normalized, [("result", f"in{number}")]),
        ])  # fmt: skip
    return workflow
