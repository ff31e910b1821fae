"""One run of the app, from checked settings to results."""

import hashlib
from contextlib import ExitStack
from pathlib import Path

from bids_odfglow.io.derivatives.jobs import job_in, locked, remove_work
from bids_odfglow.io.derivatives.names import describe_dataset
from bids_odfglow.pipeline.checks import Checked
from bids_odfglow.pipeline.engine.nodes import Context
from bids_odfglow.pipeline.engine.runner import running
from bids_odfglow.pipeline.levels import Levels, Results
from bids_odfglow.pipeline.workflows.report import write_reports
from bids_odfglow.settings import Settings


def run_level(settings: Settings, checked: Checked) -> Results:
    out, work = settings.output_dir, work_folder(settings)
    with job_in(out, work) as job:
        describe_dataset(out, settings.bids_dir)
        with ExitStack() as stack:
            if settings.level == "group":
                # Group jobs take turns, as each one rewrites the template and the scans on it.
                stack.enter_context(locked(out / "logs" / "group.lock"))
                stack.enter_context(locked(work / "group.lock"))
            runner = stack.enter_context(running(settings, Context(out, work, checked.resources)))
            levels = Levels(checked, runner)
            if not settings.reports_only:
                {"participant": levels.participant, "train": levels.train, "group": levels.group}[
                    settings.level
                ]()
            if settings.level != "train" or settings.reports_only:
                levels.results.reports = write_reports(runner, checked, levels.results)
        if settings.clean_workdir and not levels.results.failures:
            remove_work(job)
    return levels.results


def work_folder(settings: Settings) -> Path:
    """A folder of our own, so that cleaning it touches nothing of the user's."""
    if settings.work_dir is None:
        return settings.output_dir / "work" / "odfglow"
    return (
        settings.work_dir / f"odfglow-{hashlib.sha256(bytes(settings.output_dir)).hexdigest()[:8]}"
    )
