"""Nodes as Slurm jobs, through Nipype's SLURM plugin."""

import logging
import math
import os
import shlex
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import nipype
from nipype import Node
from nipype.pipeline.plugins import SLURMPlugin

from bids_odfglow.errors import InputError, SettingsError
from bids_odfglow.pipeline.engine.nodes import Stop
from bids_odfglow.pipeline.engine.plugin import Plugin

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30
_MEMORY_MARGIN = 2
"""A node's memory is an estimate, and Slurm kills a job that exceeds its request."""

_log = logging.getLogger(__name__)


def check_batch(plugin: Plugin, work: Path) -> None:
    if not plugin.submits_jobs:
        return
    # Nipype pastes the path between quotes in Python source, and into a glob pattern.
    if odd := sorted(set(str(work)) & set("'\\[")):
        raise InputError(work, f"Nipype's batch scripts cannot hold a {odd[0]}; choose another -w")
    if not shutil.which("sbatch"):
        raise SettingsError("--use-plugin: sbatch is not on PATH; run outside any container")


class SlurmJobs(SLURMPlugin):  # type: ignore[misc]
    """Nipype writes each node's batch script and reads its result.

    Its calls to Slurm are replaced, as they miss a refusal and ask once for every job in the queue.
    """

    def __init__(self, plugin: Plugin, logs: Path) -> None:
        super().__init__(plugin_args={"template": plugin.arguments.template})
        self._arguments, self._logs = plugin.arguments, logs
        self._config = {"execution": {"job_finished_timeout": self._arguments.job_finished_timeout}}
        self._nodes: dict[int, Node] = {}
        self._queued: set[str] = set()
        self._refused = False

    @property
    def is_full(self) -> bool:
        return self._refused or len(self._nodes) >= self._arguments.max_jobs

    def start(self, node: Node) -> bool:
        execution = {"create_report": "false", "remove_unnecessary_outputs": "false"}
        node.config = {"execution": dict(nipype.config._sections["execution"]) | execution}
        try:
            self._nodes[self._submit_job(node)] = node
        except SettingsError:
            if not self._nodes:
                raise
            # Sites limit a user's jobs, so it may be accepted when another has ended.
            self._refused = True
        return not self._refused

    def collect(self) -> list[tuple[Node, object]]:
        self._refused, pause = False, _FIRST_PAUSE_SECONDS
        while True:
            time.sleep(pause)
            pause = min(1.2 * pause, _LONGEST_PAUSE_SECONDS)
            queue = _call("squeue", "--all", "--noheader", "--format=%A", f"--user={os.getuid()}")
            if queue.returncode:
                _log.warning("Still waiting, as Slurm does not answer: %s", queue.stderr.strip())
                continue
            self._queued = set(queue.stdout.split())
            if ended := [number for number in self._nodes if not self._is_pending(number)]:
                return [(self._nodes.pop(number), self._ending(number)) for number in ended]

    def close(self) -> None:
        if self._nodes:
            _call("scancel", *map(str, self._nodes))

    def _is_pending(self, taskid: int) -> bool:
        return str(taskid) in self._queued

    def _submit_batchtask(self, scriptfile: str, node: Node) -> int:
        self._logs.mkdir(parents=True, exist_ok=True)
        receipt, arguments = node.interface.receipt, self._arguments
        answer = _call(
            "sbatch",
            "--parsable",
            f"--job-name={receipt.step}.{receipt.owner}",
            f"--output={str(self._logs).replace('%', '%%')}/%j.log",
            f"--cpus-per-task={node.n_procs}",
            f"--mem={math.ceil(1024 * _MEMORY_MARGIN * node.mem_gb)}M",
            # The user's come last, where they overrule the node's.
            *shlex.split(arguments.sbatch_args),
            *shlex.split(arguments.gpu_sbatch_args if node.is_gpu_node() else ""),
            scriptfile,
        )
        if answer.returncode:
            complaint = " ".join(answer.stderr.replace("sbatch: error:", "").split())
            raise SettingsError(f"--use-plugin: Slurm refused a job: {complaint}")
        number = int(answer.stdout.split()[-1].partition(";")[0])
        self._pending[number] = node.output_dir()
        return number

    def _ending(self, number: int) -> object:
        report: dict[str, Any] = self._get_result(number)
        self._clear_task(number)
        if not report["traceback"]:
            return report["result"].outputs.result
        if report["result"] and (stop := report["result"].runtime.get("stop")):
            return stop
        return Stop(
            f"job {number} ended without a result, most often at its limit of time or memory; "
            f"see {self._logs / f'{number}.log'}"
        )


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=False)
