"""Kill runs at random moments, fill their disk, and compare the results with an undisturbed run's.

python -m benchmarks.studies.survival FOLDER [--small-disk MOUNT]

Each output folder is attempted again and again until a run ends before its kill is due. The kills
take turns among the whole job, its first process alone, and a worker alone.
"""

import argparse
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from itertools import count
from pathlib import Path

import psutil

from bids_odfglow.io.files import PARTIAL
from bids_odfglow.simulate.cohort import simulate_cohort
from bids_odfglow.simulate.options import CohortSettings
from tests.outputs import leftovers_in, results_in

QUICK = "--correction builtin --train-steps 100 --sloppy --omp-nthreads 1 --device cpu"
VICTIMS = ("job", "parent", "worker")
PATIENCE_SECONDS = 5


def start(bids: Path, out: Path) -> subprocess.Popen[str]:
    command = [Path(sys.executable).with_name("bids-odfglow"), bids, out, "group", *QUICK.split()]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    command += ["--nprocs=2", "--skip-bids-validation"]
    return subprocess.Popen(command, text=True, start_new_session=True, **pipes)


def kill_when_due(run: subprocess.Popen[str], out: Path, victim: str, draw: random.Random) -> bool:
    """Kill after some files or seconds and, if one is seen in time, while a file is written."""

    def names() -> list[str]:
        return [name for _, _, found in os.walk(out) for name in found]

    files, moment = len(names()) + draw.randint(8, 60), time.monotonic() + draw.uniform(5, 70)
    while len(names()) < files and time.monotonic() < moment and run.poll() is None:
        time.sleep(0.2)
    before, deadline = set(names()), time.monotonic() + PATIENCE_SECONDS
    while run.poll() is None:
        os.killpg(run.pid, signal.SIGSTOP)
        writing = any(name.startswith(PARTIAL) for name in set(names()) - before)
        family = psutil.Process(run.pid).children()
        workers = [each for each in family if "spawn_main" in " ".join(each.cmdline())]
        if hit := writing or time.monotonic() > deadline:
            for process in {"job": [run, *family], "worker": workers[:1]}.get(victim) or [run]:
                process.kill()
        with suppress(ProcessLookupError):
            os.killpg(run.pid, signal.SIGCONT)
        if hit:
            return True
        time.sleep(0.02)
    return False


def verdict(name: str, out: Path, expected: dict[str, str]) -> bool:
    found, leftovers = results_in(out), leftovers_in(out)
    differing = sorted({name for name, _ in found.items() ^ expected.items()})
    print(f"{name}: {len(expected)} results, differing {differing}, leftovers {leftovers}")
    return not differing and not leftovers


def kill_trials(bids: Path, folder: Path, expected: dict[str, str], kills: int, seed: int) -> bool:
    draw, killed, passes = random.Random(seed), 0, True
    for number in count():
        out = folder / f"killed-{number}"
        while True:
            run, victim = start(bids, out), VICTIMS[killed % len(VICTIMS)]
            hit = killed < kills and kill_when_due(run, out, victim, draw)
            # The pipe closes only when the workers have gone too.
            complaint = run.communicate(timeout=1800)[1]
            if not hit:
                assert run.returncode == 0, complaint
                break
            killed += 1
            partial, saved = (len(list(out.rglob(x))) for x in (f"{PARTIAL}-*", "fold-*.pt"))
            state = f"{len(results_in(out))} files, {partial} partial, {saved} checkpoints"
            print(f"kill {killed} ({victim}): exit {run.returncode}, {state}", flush=True)
        passes &= verdict(out.name, out, expected)
        if killed == kills:
            break
    return passes


def full_disk_trial(bids: Path, disk: Path, expected: dict[str, str], sizes: list[int]) -> bool:
    """The disk has room for each of these numbers of bytes in turn, and then for everything."""
    out, ballast, passes = disk / "out", disk / "ballast", True
    for size in sizes:
        with ballast.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(disk).free - size)
        run = start(bids, out)
        complaint = run.communicate()[1]
        print(f"{size} bytes free: exit {run.returncode}, {complaint.splitlines()[-1]}")
        passes &= complaint.count("error") == 1 and "No space left" in complaint
        ballast.unlink()
    start(bids, out).communicate()
    return verdict("full disk", out, expected) and passes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder for the cohort and the outputs")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disk", type=Path, help="an empty file system of 100 MB, to fill")
    options = parser.parse_args()
    bids, calm = options.folder / "bids", options.folder / "undisturbed"
    simulate_cohort(bids, CohortSettings(participants=4, voxel_size=10))
    run = start(bids, calm)
    complaint = run.communicate()[1]
    assert run.returncode == 0, complaint
    expected = results_in(calm)
    passes = kill_trials(bids, options.folder, expected, options.kills, options.seed)
    if options.small_disk:
        size = sum(path.stat().st_size for path in calm.rglob("*"))
        passes &= full_disk_trial(
            bids, options.small_disk, expected, [0, size // 4, size // 4, size // 4]
        )
    return int(not passes)


if __name__ == "__main__":
    sys.exit(main())
