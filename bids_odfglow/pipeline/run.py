"""One run of the app, from checked settings to results."""

import hashlib
import shutil
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from bids_odfglow.io.derivatives import describe_dataset
from bids_odfglow.pipeline.checks import Checked
from bids_odfglow.pipeline.levels import Levels, Results
from bids_odfglow.pipeline.nodes import Context
from bids_odfglow.pipeline.runner import running
from bids_odfglow.settings import Settings


def run_level(settings: Settings, checked: Checked) -> Results:
    describe_dataset(settings.output_dir, settings.bids_dir)
    work = work_folder(settings)
    with running(settings, Context(settings.output_dir, work, checked.resources)) as runner:
        levels = Levels(checked, runner)
        {"participant": levels.participant, "train": levels.train, "group": levels.group}[
            settings.level
        ]()
    if settings.clean_workdir and not levels.results.failures:
        _clean(work)
    return levels.results


def work_folder(settings: Settings) -> Path:
    """A folder of our own, so that cleaning it touches nothing of the user's."""
    if settings.work_dir is None:
        return settings.output_dir / "work" / "odfglow"
    return (
        settings.work_dir / f"odfglow-{hashlib.sha256(bytes(settings.output_dir)).hexdigest()[:8]}"
    )


def _clean(work: Path) -> None:
    """Remove the work folder, unless another job is still using it."""
    with suppress(Timeout):
        for nodes in work.glob("nodes-*"):
            with FileLock(nodes / "in-use", timeout=0):
                pass
        shutil.rmtree(work, ignore_errors=True)
