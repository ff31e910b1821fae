"""Whole commands and the API on small inputs, with start-up, compression and reports included."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Row, budget, installed, measure

# No cache entry is found in time, so each step goes to a worker, and there finds its work done.
REPLAY = """
from bids_odfglow.cli.app import main
from bids_odfglow.pipeline.engine.step import StepNode
StepNode.is_cached = lambda node: (False, False)
raise SystemExit(main())
"""


def run(long: bool) -> Iterator[Row]:
    yield budget("bids-odfglow --help", ["bids-odfglow", "--help"], 0.3, repeats=3)
    with tempfile.TemporaryDirectory() as name:
        bids, out = Path(name, "bids"), Path(name, "out")
        demo = measure(lambda: importing_and_the_rest([installed("odfglow"), "demo", name]))
        yield Row("The demo", "its budget", demo.seconds, 300, 1, demo.peak_gib)

        rerun = ["bids-odfglow", bids, out, "group"]
        yield budget("The demo's group level, with nothing to do", rerun, 15, repeats=2)

        replay = measure(lambda: importing_and_the_rest([sys.executable, "-c", REPLAY, *rerun[1:]]))
        imports, scheduling = demo.value[0], replay.value[1]
        note = f"{imports:.1f} s of imports and {scheduling:.1f} s else, summed over all processes"
        work = "The demo's scheduling, start-up and imports"
        yield Row(work, "its budget", imports + scheduling, 40, 1, replay.peak_gib, note=note)

        (tensors,) = out.glob("sub-01/dwi/*diffusivity_desc-short_dwimap.nii.gz")
        command = ["odfglow", "generate", tensors, Path(name, "odf.nii.gz"), "--layout", "odfglow"]
        yield replace(budget("odfglow generate on a scan of the demo", command, 60), goal=None)
        called = measure(lambda: through_the_api(bids / "sub-01" / "dwi"), repeats=2)
        work = "The API's read_scan, fit and generate on that scan"
        yield Row(work, "its budget", called.seconds, 60, None, called.peak_gib)


def through_the_api(folder: Path) -> object:
    from bids_odfglow import api

    scan = api.read_scan(*(folder / f"sub-01_dwi.{end}" for end in ("nii.gz", "bval", "bvec")))
    return api.Model.load().generate_from_signal(api.fit(scan))


def importing_and_the_rest(command: list[object]) -> tuple[float, float]:
    """The seconds that a command's processes spend on imports, and their other CPU seconds."""
    before, timing = os.times(), os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    ran = subprocess.run(command, check=True, capture_output=True, text=True, env=timing)
    imports = sum(map(int, re.findall(r"import time: +(\d+)", ran.stderr))) / 1e6
    return imports, sum(os.times()[2:4]) - sum(before[2:4]) - imports
