"""A workflow of your own, with stock Nipype nodes before and after one of bids-odfglow's builders.

python workflows/nipype/fit_and_reorient.py BIDS OUT

Each participant's first scan is fitted into OUT, and its FA map is copied to OUT/lps in LPS order.
"""

import sys
from pathlib import Path

from bids_odfglow.pipeline.workflows.participant import init_fit_wf

# isort: split
from nipype import DataSink, Function, Node, Workflow
from nipype.interfaces.image import Reorient


def find_scan(bids: Path, out: Path, label: str):
    """Nipype runs this from its source, so it makes its own imports."""
    from bids_odfglow.pipeline.plan import Plan
    from bids_odfglow.settings import Settings

    plan = Plan(Settings(bids_dir=bids, output_dir=out, level="participant"))
    first = plan.scans(label)[0]
    return first.scan, plan.draw(first)


def main(bids: Path, out: Path) -> None:
    labels = sorted(folder.name.removeprefix("sub-") for folder in bids.glob("sub-*/"))
    imports = ["from pathlib import Path"]
    finder = Function(["bids", "out", "label"], ["scan", "draw"], find_scan, imports=imports)
    find = Node(finder, name="find", iterables=("label", labels), overwrite=True)
    find.inputs.trait_set(bids=bids, out=out)
    fit_wf = init_fit_wf(out, correction="none")
    reorient = Node(Reorient(orientation="LPS"), name="reorient")
    sink = Node(DataSink(base_directory=str(out)), name="sink")

    workflow = Workflow("mine", base_dir=out / "work")
    workflow.connect([
        (find, fit_wf, [("scan", "inputnode.scan"), ("draw", "inputnode.draw")]),
        (fit_wf, reorient, [("outputnode.fa", "in_file")]),
        (reorient, sink, [("out_file", "lps")]),
    ])  # fmt: skip
    # For MultiProc, add plugin_args={"mp_context": "spawn"}: forking after torch has run can hang.
    workflow.run("Linear")


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
