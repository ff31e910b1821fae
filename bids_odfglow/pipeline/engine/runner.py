"""Running workflows through Nipype, and learning what came of each step."""

import gc
import logging
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from nipype import Node, Workflow
from nipype.pipeline.engine.utils import topological_sort
from nipype.pipeline.plugins.base import PluginBase
from nipype.utils.filemanip import loadpkl
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from bids_odfglow.errors import OdfGlowError
from bids_odfglow.io.derivatives.jobs import Job
from bids_odfglow.io.files import replacing, write_text
from bids_odfglow.pipeline.engine.local import LocalPlugin
from bids_odfglow.pipeline.engine.plugins import NIPYPE_PLUGINS, read_plugin
from bids_odfglow.pipeline.engine.resources import Resources
from bids_odfglow.pipeline.engine.slurm import SlurmPlugin
from bids_odfglow.pipeline.engine.step import Step, Stop
from bids_odfglow.records.scans import Failure
from bids_odfglow.settings import Settings

Record = TypeVar("Record")

_POLL_SECONDS = 0.2

_log = logging.getLogger(__name__)


@dataclass
class Endings:
    """The results of a workflow's steps, and why others have none. Both are by node."""

    results: dict[str, object] = field(default_factory=dict)
    stops: dict[str, tuple[str | None, str]] = field(default_factory=dict)

    def of(self, kind: type[Record]) -> list[Record]:
        return [result for _, result in sorted(self.results.items()) if isinstance(result, kind)]

    @property
    def failures(self) -> list[Failure]:
        return [Failure(who, reason) for _, (who, reason) in sorted(self.stops.items()) if who]


@dataclass
class Runner:
    """Runs one stage after another on the same workers. Without a job, it only looks them up."""

    settings: Settings
    resources: Resources
    job: Job | None = None
    plugin: PluginBase | None = None

    @property
    def means(self) -> dict[str, Any]:
        """The arguments that tell a builder what its steps may use."""
        gpu, threads = self.resources.device == "cuda", self.resources.threads
        return {"work": self.settings.work, "gpu": gpu, "threads": threads}

    def run(
        self, name: str, title: str, workflows: Iterable[Workflow], any_device: bool = False
    ) -> Endings:
        """Run workflows side by side. A participant's failure is returned; any other is raised.

        With `any_device`, finished results of another device are reused.
        """
        if self.job is None:
            return self.look_up(workflows, any_device)
        workflow, steps = self._stage(name, workflows, any_device)
        if not steps:
            return Endings()
        if self.settings.write_graph:
            with replacing(self.job.out / "logs" / f"{name}.dot") as partial:
                workflow.write_hierarchical_dotfile(str(partial), colored=True)
        _log.log(logging.DEBUG if sys.stderr.isatty() else logging.INFO, "%s", title)
        self.job.scratch.mkdir(parents=True, exist_ok=True)
        with tqdm(desc=title, total=steps, unit="step", disable=None, smoothing=0) as bar:
            endings = self._run(workflow, self.plugin, tempfile.mkdtemp(dir=self.job.scratch), bar)
        for participant, reason in endings.stops.values():
            if participant is None:
                raise OdfGlowError(reason)
        return endings

    def look_up(self, workflows: Iterable[Workflow], any_device: bool = False) -> Endings:
        """The results that are in the cache. Nothing is computed."""
        workflow, _ = self._stage("cached_wf", workflows, any_device)
        with tempfile.TemporaryDirectory() as folder:
            return self._run(workflow, _LookUpPlugin(), folder, tqdm(disable=True))

    def _stage(self, name: str, parts: Iterable[Workflow], any_device: bool) -> tuple[Any, int]:
        workflow = Workflow(name)
        workflow.add_nodes(list(parts))
        steps = [x.interface for x in workflow._get_all_nodes() if isinstance(x.interface, Step)]
        for step in steps:
            step.job, step.cards, step.any_device = self.job, self.resources.cards, any_device
        return workflow, len(steps)

    def _run(self, workflow: Workflow, plugin: Any, folder: str, bar: Any) -> Endings:
        endings = Endings()

        def note(node: Node, status: str) -> None:
            if status == "exception":
                entry = node.interface.entry if isinstance(node.interface, Step) else None
                who = entry.participant if entry else None
                endings.stops[node.itername] = who, self._reason(node, who)
            elif status == "end" and isinstance(node.interface, Step):
                endings.results[node.itername] = node.result.outputs.result
                bar.update()
                _log.debug("Finished %s", node.itername)

        workflow.base_dir, plugin._status_callback = folder, note
        # Nipype's crash files hold every input, and it fails to write one for a killed node.
        plugin._report_crash = lambda node, result=None: None
        workflow.config["execution"] |= {
            "create_report": False,
            "remove_unnecessary_outputs": False,
            "poll_sleep_duration": 0 if isinstance(plugin, LocalPlugin) else _POLL_SECONDS,
            "job_finished_timeout": read_plugin(
                self.settings.use_plugin
            ).arguments.job_finished_timeout,
        }
        # MultiProc collects garbage at every turn, which is slow among torch's many objects.
        gc.freeze()
        try:
            workflow.run(plugin)
        except Exception as error:
            # Once all else is done, Nipype raises the first failure again.
            if endings.stops and plugin.proc_done.all() and not plugin.proc_pending.any():
                return endings
            if isinstance(error, RuntimeError):
                raise OdfGlowError(" ".join(str(error).split())[-500:]) from error
            raise
        finally:
            gc.unfreeze()
        return endings

    def _reason(self, node: Node, participant: str | None) -> str:
        """What to tell the user, raised at once where the run should not go on."""
        stop = _stop_of(node)
        reason = stop.reason
        if stop.traceback and self.job:
            crash = self.job.out / "logs" / "crashes" / f"{node.itername}-{self.job.name}.txt"
            reason = f"{reason} in {node.name}; see {write_text(crash, stop.traceback)}"
        if stop.ends_run:
            raise OSError(reason)
        if self.settings.stop_on_first_crash:
            raise OdfGlowError(f"sub-{participant} failed: {reason}" if participant else reason)
        return reason


@contextmanager
def running(settings: Settings, resources: Resources, job: Job) -> Iterator[Runner]:
    choice = read_plugin(settings.use_plugin)
    with ExitStack() as stack:
        stack.callback(_clear_scratch, job.scratch, keep_logs=bool(settings.verbose))
        # The processors are the workers', so this process keeps to one thread.
        stack.enter_context(threadpool_limits(1))
        if not choice.submits_jobs:
            plugin = LocalPlugin(resources)
        elif choice.name == "SLURM":
            plugin = SlurmPlugin(choice.arguments, job.out / "logs" / "slurm")
        else:
            plugin = NIPYPE_PLUGINS[choice.name](plugin_args=choice.plugin_args)
        stack.callback(getattr(plugin, "close", lambda: None))
        yield Runner(settings, resources, job, plugin)


class _LookUpPlugin(PluginBase):  # type: ignore[misc]
    def run(self, graph: Any, config: Any, updatehash: bool = False) -> None:
        found = set[Node]()
        for node in topological_sort(graph)[0]:
            if found.issuperset(graph.predecessors(node)) and node.is_cached()[0]:
                found.add(node)
                self._status_callback(node, "end")


def _stop_of(node: Node) -> Stop:
    """As the step recorded it or, if it could not, from the error that the plugin is handling."""
    error = sys.exception()
    # A batch plugin renames the result of a job that failed.
    for name in (f"result_{node.name}.pklz", "crashstore.pklz"):
        with suppress(AttributeError, OSError):
            saved = loadpkl(Path(node.output_dir(), name))
            stop: Stop = (saved["result"] if isinstance(saved, dict) else saved).runtime.stop
            return stop
    return Stop.of(error or OdfGlowError("its job ended without a result"))


def _clear_scratch(scratch: Path, keep_logs: bool) -> None:
    """Nipype's pickles hold every input and some of the environment, so they never stay."""
    if not keep_logs:
        shutil.rmtree(scratch, ignore_errors=True)
    for path in scratch.rglob("*.pklz"):
        path.unlink()
