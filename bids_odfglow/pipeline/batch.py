"""Nodes as jobs of a cluster's scheduler, through Nipype's batch plugins."""

import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import time
from pathlib import Path
from typing import Any

import nipype
from nipype import Node
from nipype.pipeline import plugins

from bids_odfglow.errors import InputError, SettingsError
from bids_odfglow.pipeline.nodes import Stop
from bids_odfglow.pipeline.plugin import Plugin

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30
_MEMORY_MARGIN = 2
"""A node's memory is an estimate, and the scheduler kills a job that exceeds its request."""

_log = logging.getLogger(__name__)


def check_batch(plugin: Plugin, work: Path) -> None:
    if plugin.name == "SLURM" and not shutil.which("sbatch"):
        raise SettingsError("--use-plugin: sbatch is not on PATH; run outside any container")
    # Nipype pastes the path into shell commands and Python source as it is.
    if plugin.submits_jobs and (odd := re.search(r"[^\w/.+=,:@-]", str(work))):
        raise InputError(work, f"Nipype's batch scripts cannot hold {odd[0]!r}; choose another -w")


class BatchJobs:
    """Submits a job for each node, with the same methods as `Workers`."""

    def __init__(self, plugin: Plugin) -> None:
        kind = _Slurm if plugin.name == "SLURM" else getattr(plugins, f"{plugin.name}Plugin")
        self._limits, self._plugin = plugin.limits, kind(plugin_args=plugin.arguments)
        self._plugin._config = {
            "execution": {"job_finished_timeout": plugin.limits.job_finished_timeout}
        }
        self._jobs: dict[int, Node] = {}
        # Nipype names jobs after it, and cron and containers leave it out.
        os.environ.setdefault("LOGNAME", "odfglow")

    @property
    def is_full(self) -> bool:
        return len(self._jobs) >= self._limits.max_jobs

    def start(self, node: Node) -> bool:
        execution = {"create_report": "false", "remove_unnecessary_outputs": "false"}
        node.config = {"execution": dict(nipype.config._sections["execution"]) | execution}
        node.plugin_args = {"sbatch_args": self._sbatch_args(node), "overwrite": True}
        try:
            self._jobs[self._plugin._submit_job(node)] = node
        except RuntimeError as error:
            complaint = " ".join(re.findall(r"sbatch: .*", str(error))) or str(error).split("\n")[0]
            raise SettingsError(f"--use-plugin: a job was refused: {complaint}") from error
        return True

    def collect(self) -> list[tuple[Node, object]]:
        pause = _FIRST_PAUSE_SECONDS
        while True:
            time.sleep(pause)
            pause = min(1.2 * pause, _LONGEST_PAUSE_SECONDS)
            if isinstance(self._plugin, _Slurm):
                self._plugin.look_at_queue()
            reports = {number: self._plugin._get_result(number) for number in self._jobs}
            ended = [
                (self._jobs.pop(number), self._ending(number, report))
                for number, report in reports.items()
                if report
            ]
            if ended:
                return ended

    def close(self) -> None:
        if self._jobs and isinstance(self._plugin, _Slurm):
            subprocess.run(["scancel", *map(str, self._jobs)], check=False)

    def _sbatch_args(self, node: Node) -> str:
        """The user's come last, where they overrule the node's."""
        log = node.interface.receipt.out / "logs" / "slurm"
        log.mkdir(parents=True, exist_ok=True)
        megabytes = math.ceil(1024 * _MEMORY_MARGIN * node.mem_gb)
        file = shlex.quote(str(log).replace("%", "%%") + "/%j.out")
        own = f"--cpus-per-task={node.n_procs} --mem={megabytes}M -o {file} -e {file}"
        gpu = self._limits.gpu_sbatch_args if node.is_gpu_node() else ""
        return f"{own} {self._limits.sbatch_args} {gpu}"

    def _ending(self, number: int, report: dict[str, Any]) -> object:
        self._plugin._clear_task(number)
        if not report["traceback"]:
            return report["result"].outputs.result
        if report["result"] and (stop := report["result"].runtime.get("stop")):
            return stop
        return Stop(
            f"job {number} ended without a result, most often at its limit of time or memory; "
            "see its log"
        )


class _Slurm(plugins.SLURMPlugin):  # type: ignore[misc]
    """Asks for the whole queue at once, where Nipype asks once for each job."""

    def look_at_queue(self) -> None:
        command = ["squeue", "--all", "--noheader", "--format=%A", f"--user={os.getuid()}"]
        answer = subprocess.run(command, capture_output=True, text=True, check=False)
        self._queued = None if answer.returncode else answer.stdout.split()
        if answer.returncode:
            _log.warning("Still waiting, as Slurm does not answer: %s", answer.stderr.strip())

    def _is_pending(self, taskid: int) -> bool:
        return self._queued is None or str(taskid) in self._queued
