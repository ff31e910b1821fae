"""How whole runs grow with the cohort, and how long planning takes."""

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.harness import Row, budget, measure
from bids_odfglow.pipeline.checks import check
from bids_odfglow.pipeline.engine.graph import given
from bids_odfglow.pipeline.engine.runner import Runner
from bids_odfglow.pipeline.finished import finished_fits
from bids_odfglow.pipeline.run import next_stages
from bids_odfglow.pipeline.workflows.group import init_template_wf
from bids_odfglow.pipeline.workflows.participant import init_generate_wf
from bids_odfglow.records.scans import Fits, ScanName
from bids_odfglow.settings import Settings
from bids_odfglow.simulate.cohort import simulate_cohort
from bids_odfglow.simulate.options import CohortSettings

SMALL, LARGE, PLANNED = 20, 200, 1000
# Small images and little training leave the bookkeeping, which is what could grow too fast, bare.
QUICK = "--correction none --train-steps 2 --sloppy --omp-nthreads 1 --nprocs 2 --device cpu"


def group_command(folder: Path, participants: int) -> list[object]:
    bids = folder / f"bids-{participants}"
    simulate_cohort(bids, CohortSettings(participants=participants, voxel_size=10))
    return ["bids-odfglow", bids, folder / f"out-{participants}", "group", *QUICK.split()]


def link_cohort(source: Path, bids: Path) -> None:
    """Many participants who all have the files of the first."""
    for label in (f"sub-{number:04}" for number in range(PLANNED)):
        (bids / label / "dwi").mkdir(parents=True)
        for file in (source / "sub-01" / "dwi").iterdir():
            (bids / label / "dwi" / file.name.replace("sub-01", label)).hardlink_to(file)
    (bids / "dataset_description.json").hardlink_to(source / "dataset_description.json")


def plan(bids: Path, out: Path, fits: Fits) -> None:
    """Find and check the scans, draw the folds, and have Nipype expand the graphs of all scans."""
    out.mkdir()
    settings = Settings(bids_dir=bids, output_dir=out, level="participant", device="cpu")
    checked = check(settings)
    assert list(next_stages(checked).values()) == ["fit"] * PLANNED
    everyone = [replace(fits, scan=replace(fits.scan, name=x.name)) for x in checked.plan.chosen]
    runner = Runner(settings, checked.resources)
    runner.look_up(
        given(init_generate_wf(out, evaluate=True, name=str(x.scan.name)), fits=x) for x in everyone
    )
    template = init_template_wf(out, PLANNED)
    runner.look_up([given(template, fits=everyone, generated=[None] * PLANNED)])


def run(long: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        command = group_command(folder, SMALL)
        small = budget("", command, 0)

        link_cohort(folder / f"bids-{SMALL}", folder / "linked")
        fits = finished_fits(folder / f"out-{SMALL}", ScanName("01"))
        planned = measure(lambda: plan(folder / "linked", folder / "none", fits))
        work = f"Planning {PLANNED} participants"
        yield Row(work, "its budget", planned.seconds, 60, 1, planned.peak_gib)

        if long:
            growth, command = LARGE / SMALL, group_command(folder, LARGE)
            limits = growth * small.seconds, round(growth * small.peak_gib, 1)
            large = budget(f"A group level of {LARGE}", command, *limits)
            note = f"{SMALL} took {small.seconds:.0f} s and {small.peak_gib:.1f} GiB"
            yield replace(large, peer=f"{growth:.0f} times that of {SMALL}", note=note)
