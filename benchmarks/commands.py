"""Whole commands against their budgets, with start-up, compression and reports included."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import psutil

from benchmarks.harness import Row, measure
from benchmarks.scans import write_hcp_participant


def budget(
    work: str, command: list[object], seconds: float, gib: float | None = None, repeats: int = 1
) -> Row:
    program, *arguments = command
    line = [str(part) for part in (Path(sys.executable).with_name(program), *arguments)]
    own_gib = psutil.Process().memory_info().rss / 2**30
    ran = measure(lambda: subprocess.run(line, check=True, capture_output=True), repeats)
    peak = ran.peak_gib - own_gib
    note = "" if gib is None else f"the memory budget is {gib} GiB"
    return Row(work, "its budget", ran.seconds, seconds, 1, peak, gib is None or peak < gib, note)


def run(long: bool) -> Iterator[Row]:
    yield budget("bids-odfglow --help", ["bids-odfglow", "--help"], 0.3, repeats=3)
    with tempfile.TemporaryDirectory() as name:
        hcp, out = Path(name, "hcp"), Path(name, "out")
        write_hcp_participant(hcp)
        command = ["bids-odfglow", hcp, out, "participant", "--input-type", "hcpya"]
        yield budget("From a corrected HCP-size scan to its report", command, 240, 8)
        (tensors,) = out.glob("sub-*/dwi/*diffusivity_desc-short_dwimap.nii.gz")
        command = ["odfglow", "generate", tensors, out / "odf.nii.gz", "--layout", "odfglow"]
        yield budget("odfglow generate at HCP size", command, 60, 4)
        if long:
            yield budget("The demo", ["odfglow", "demo", Path(name, "demo")], 300)
            yield budget(
                "The demo's group level, with nothing to do",
                ["bids-odfglow", Path(name, "demo/bids"), Path(name, "demo/out"), "group"],
                10,
            )
