"""Running workflows, and learning what came of each node."""

import logging
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from filelock import FileLock
from nipype import Node, Workflow
from tqdm import tqdm

from bids_odfglow.errors import InputError, OdfGlowError
from bids_odfglow.io.records import Failure
from bids_odfglow.pipeline.nodes import REASON_FILE, Context, Step
from bids_odfglow.pipeline.plugin import LocalPlugin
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

    def __init__(self, settings: Settings, context: Context, nodes_dir: Path) -> None:
        self.settings, self.context, self._nodes_dir = settings, context, nodes_dir
        self._local = LocalPlugin(context.resources, {"status_callback": self._note})
        self._ended: dict[str, Node] = {}
        self._failed: list[Node] = []

    def run(self, workflow: Workflow, title: str) -> Outcome:
        """A participant's failure is reported in the outcome. Any other is raised."""
        self._configure(workflow)
        self._ended, self._failed = {}, []
        steps = sum(isinstance(node.interface, Step) for node in workflow._get_all_nodes())
        if not steps:
            return Outcome((), ())
        _log.log(logging.DEBUG if sys.stderr.isatty() else logging.INFO, "%s", title)
        with tqdm(desc=title, total=steps, unit="step", disable=None, smoothing=0) as self._bar:
            if self.settings.use_plugin is None:
                workflow.run(self._local)
            else:
                self._run_elsewhere(workflow, self.settings.use_plugin)
        for node in self._failed:
            if getattr(node, "participant", None) is None:
                raise OdfGlowError(self._reason(node))
        return Outcome(
            tuple(node.result.outputs.result for _, node in sorted(self._ended.items())),
            tuple(Failure(node.participant, self._reason(node)) for node in self._failed),
        )

    def close(self) -> None:
        self._local.close()

    def _configure(self, workflow: Workflow) -> None:
        workflow.base_dir = str(self._nodes_dir)
        # Every option is set here, so that a stray nipype.cfg changes nothing.
        workflow.config["execution"] = {
            "crashdump_dir": str(self.context.out / "logs" / "crashes"),
            "crashfile_format": "txt",
            "create_report": "false",
            "hash_method": "timestamp",
            "local_hash_check": "false",
            "poll_sleep_duration": 0.5,
            "remove_node_directories": "false",
            "remove_unnecessary_outputs": "false",
            "stop_on_first_crash": "false",
            "stop_on_first_rerun": "false",
            "use_relative_paths": "false",
            "write_provenance": "false",
        }
        if self.settings.write_graph:
            dot = self.context.out / "logs" / f"{workflow.name}.dot"
            workflow.write_hierarchical_dotfile(str(dot), colored=True)

    def _run_elsewhere(self, workflow: Workflow, plugin_file: Path) -> None:
        choice = read_plugin(plugin_file)
        arguments = {**choice.get("plugin_args", {}), "status_callback": self._note}
        try:
            workflow.run(choice["plugin"], {"mp_context": "spawn", **arguments})
        except RuntimeError:
            if not self._failed:
                raise

    def _note(self, node: Node, status: str) -> None:
        if status == "exception":
            self._failed.append(node)
            if self.settings.stop_on_first_crash:
                raise OdfGlowError(self._reason(node))
        elif status == "end" and isinstance(node.interface, Step):
            self._ended[node.fullname] = node
            self._bar.update()
            _log.debug("Finished %s", node.fullname)

    def _reason(self, node: Node) -> str:
        stated = Path(node.output_dir(), REASON_FILE)
        if stated.exists():
            return stated.read_text(encoding="utf-8")
        crashes = self.context.out / "logs" / "crashes"
        return f"the step {node.name} failed unexpectedly; its crash file is in {crashes}"


def read_plugin(path: Path) -> dict[str, Any]:
    """A plugin file as fMRIPrep takes it: YAML with `plugin` and, optionally, `plugin_args`."""
    try:
        choice = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError as error:
        raise InputError(path, "not YAML: " + " ".join(str(error).split())) from error
    if not isinstance(choice, dict) or "plugin" not in choice:
        raise InputError(path, "names no Nipype plugin; add a line such as `plugin: SLURM`")
    return choice


@contextmanager
def running(settings: Settings, context: Context) -> Iterator[Runner]:
    """A runner whose nodes work in a folder that no other job uses."""
    context.work.mkdir(parents=True, exist_ok=True)
    nodes_dir = Path(tempfile.mkdtemp(prefix="nodes-", dir=context.work))
    try:
        with (
            FileLock(nodes_dir / "in-use"),
            closing(Runner(settings, context, nodes_dir)) as runner,
        ):
            yield runner
    finally:
        if not settings.verbose:
            shutil.rmtree(nodes_dir, ignore_errors=True)
