"""Try everything on this machine's GPU, and write one small report: `make gpu-check`.

The report holds versions, times and verdicts, and nothing of the user's.
"""

import argparse
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel as nib
import numpy as np
import torch

from benchmarks import gpu
from bids_odfglow import __version__
from bids_odfglow.errors import OdfGlowError
from bids_odfglow.pipeline.engine.devices import choose_device
from bids_odfglow.simulate.cohort import simulate_cohort
from bids_odfglow.simulate.options import CohortSettings

COHORT = CohortSettings(participants=6, voxel_size=6)
COMPARED = {
    "tensors": "sub-*/dwi/*tensor_param-diffusivity_dwimap.nii.gz",
    "CSD": "sub-*/dwi/*csd_param-fod_dwimap.nii.gz",
    "generated ODFs": "sub-*/dwi/*glow_param-odf_dwimap.nii.gz",
    "generated fibre ODFs": "sub-*/dwi/*glow_param-fod_dwimap.nii.gz",
    "90% radius": "sub-*/dwi/*glow_param-uncertainty_dwimap.nii.gz",
    "z maps": "group/sex/*stat-z_*.nii.gz",
}
MOST_DIFFERENCE = 0.05
_APP = "import sys; from bids_odfglow.cli.app import main; sys.exit(main())"

Line = tuple[bool, str]


def python(title: str, *arguments: object, shown: int = 0) -> Line:
    """Run Python. A failure shows the end of its output, with folders' names removed."""
    start = time.perf_counter()
    command = [sys.executable, *map(str, arguments)]
    ran = subprocess.run(command, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    lines = re.sub(r"(?<![\w.])/\S*/", "", ran.stdout).splitlines()
    ending = lines[len(lines) - (30 if ran.returncode else shown) :]
    text = "\n      ".join([f"{title}: {time.perf_counter() - start:.0f} s", *ending])
    return ran.returncode == 0, text


def tests() -> list[Line]:
    options = "-q", "-m", "gpu", "--tb=line", "-rf", "-p", "no:cacheprovider"
    return [python("The CUDA tests", "-m", "pytest", *options, shown=1)]


def app(bids: Path, out: Path, device: str, model: str) -> list[Line]:
    options = "--device", device, "--model", model, "--correction", "builtin", "--nprocs", 3
    small = "--train-steps", 30, "--permutations", 500
    title = f"The whole app with --device {device} --model {model}"
    return [python(title, "-c", _APP, bids, out, "group", *options, *small)]


def agreement(on_cpu: Path, on_gpu: Path) -> Iterator[Line]:
    for name, pattern in COMPARED.items():
        differences = []
        for path in on_cpu.glob(pattern):
            here, there = (
                nib.load(x / path.relative_to(on_cpu)).get_fdata() for x in (on_cpu, on_gpu)
            )
            differences.append(np.abs(here - there).sum() / np.abs(here).sum())
        worst = max(differences, default=np.inf)
        yield worst < MOST_DIFFERENCE, f"The GPU's {name} differ from the CPU's by {worst:.1e}"


def checks(folder: Path) -> Iterator[Line]:
    # First, while nothing else uses the card.
    for row in gpu.rows():
        yield row.agrees, str(row)
    torch.cuda.empty_cache()
    simulate_cohort(bids := folder / "bids", COHORT)
    runs = {"cpu": ("cpu", "pretrained"), "gpu": ("cuda", "pretrained"), "own": ("cuda", "auto")}
    with ThreadPoolExecutor(max(1, len(os.sched_getaffinity(0)) // 3)) as pool:
        jobs = [pool.submit(app, bids, folder / name, *how) for name, how in runs.items()]
        lines = [line for job in (*jobs, pool.submit(tests)) for line in job.result()]
    yield from lines
    if lines[0][0] and lines[1][0]:
        yield from agreement(folder / "cpu", folder / "gpu")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("report", nargs="?", type=Path, default=Path("gpu-check.md"))
    report, passes = parser.parse_args().report, True
    with report.open("w", buffering=1) as file, tempfile.TemporaryDirectory() as folder:

        def say(text: str) -> None:
            print(text, flush=True)
            print(text, file=file)

        say(f"# GPU check of bids-odfglow {__version__}\n")
        say(f"Python {platform.python_version()}, torch {torch.__version__}.")
        try:
            choose_device("cuda")
        except OdfGlowError as error:
            say(str(error))
            return 1
        say(f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}.\n")
        for passed, text in checks(Path(folder)):
            say(f"- {'pass' if passed else 'FAIL'}: {text}")
            passes &= passed
    return int(not passes)


if __name__ == "__main__":
    sys.exit(main())
