"""Running workflows, and learning what came of each node."""

import logging
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import TypeVar

from nipype import Node, Workflow
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from bids_odfglow.errors import OdfGlowError
from bids_odfglow.io.derivatives.jobs import Job, job_in
from bids_odfglow.io.files import replacing, write_text
from bids_odfglow.pipeline.engine.batch import SlurmJobs
from bids_odfglow.pipeline.engine.nodes import Context, Step, Stop
from bids_odfglow.pipeline.engine.plugin import read_plugin
from bids_odfglow.pipeline.engine.schedule import Pool, run_steps
from bids_odfglow.pipeline.engine.workers import Workers
from bids_odfglow.records.scans import Failure
from bids_odfglow.settings import Settings

Record = TypeVar("Record")

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outcome:
    """The results of a workflow's steps, and the participants whose steps failed."""

    results: tuple[object, ...]
    failures: tuple[Failure, ...]

    def of(self, kind: type[Record]) -> list[Record]:
        """The results of one type, in the order of their nodes' names."""
        return [result for result in self.results if isinstance(result, kind)]


class Runner:
    """Runs one workflow after another on the same workers."""

    def __init__(self, settings: Settings, context: Context, job: Job, pool: Pool) -> None:
        self.settings, self.context, self._job, self._pool = settings, context, job, pool

    def run(self, workflow: Workflow, title: str) -> Outcome:
        """A participant's failure is reported in the outcome. Any other is raised."""
        steps = sum(isinstance(node.interface, Step) for node in workflow._get_all_nodes())
        if not steps:
            return Outcome((), ())
        if self.settings.write_graph:
            dot = self.context.out / "logs" / f"{workflow.name}.dot"
            with replacing(dot) as partial:
                workflow.write_hierarchical_dotfile(str(partial), colored=True)
        _log.log(logging.DEBUG if sys.stderr.isatty() else logging.INFO, "%s", title)
        results, stopped = dict[str, object](), dict[str, tuple[str | None, str]]()
        endings = run_steps(workflow, self._pool, self._job)
        for node, ending in tqdm(endings, title, steps, unit="step", disable=None, smoothing=0):
            if isinstance(ending, Stop):
                stopped[node.fullname] = node.participant, self._reason(node, ending)
            else:
                results[node.fullname] = ending
                _log.debug("Finished %s", node.fullname)
        failures = []
        for _, (participant, reason) in sorted(stopped.items()):
            if participant is None:
                raise OdfGlowError(reason)
            failures.append(Failure(participant, reason))
        return Outcome(tuple(results[name] for name in sorted(results)), tuple(failures))

    def _reason(self, node: Node, stop: Stop) -> str:
        """What to tell the user, raised at once where the run should not go on."""
        reason = stop.reason
        if stop.traceback:
            receipt = node.interface.receipt
            name = f"{receipt.owner}-{receipt.step}-{self._job.name}.txt"
            crash = self.context.out / "logs" / "crashes" / name
            reason = f"{reason} in {node.name}; see {write_text(crash, stop.traceback)}"
        if stop.ends_run:
            raise OSError(reason)
        if self.settings.stop_on_first_crash:
            who = f"sub-{node.participant} failed: " if node.participant else ""
            raise OdfGlowError(who + reason)
        return reason


@contextmanager
def running(settings: Settings, context: Context) -> Iterator[Runner]:
    """A runner whose nodes work in a folder that no other job uses."""
    plugin = read_plugin(settings.use_plugin)
    logs = context.out / "logs" / "slurm"
    pool: Pool = SlurmJobs(plugin, logs) if plugin.submits_jobs else Workers(context.resources)
    # The processors are the workers', so this process keeps to one thread.
    with job_in(context.out, context.work) as job, threadpool_limits(1):
        try:
            with closing(pool):
                yield Runner(settings, context, job, pool)
        finally:
            if not settings.verbose:
                shutil.rmtree(job.scratch, ignore_errors=True)
