"""Nipype's SLURM plugin, made to ask for each node's resources and to notice a refusal."""

import logging
import math
import os
import shlex
import subprocess
import time
from pathlib import Path
from typing import Any

from nipype import Node
from nipype.pipeline.plugins import SLURMPlugin

from bids_odfglow.errors import OdfGlowError, SettingsError
from bids_odfglow.pipeline.engine.plugins import Arguments

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 30.0
_MEMORY_MARGIN = 2
"""A node's memory is an estimate, and Slurm kills a job that exceeds its request."""

_log = logging.getLogger(__name__)


class SlurmPlugin(SLURMPlugin):  # type: ignore[misc]
    def __init__(self, arguments: Arguments, logs: Path) -> None:
        super().__init__(plugin_args={"template": arguments.template})
        self._arguments, self._logs, self.max_jobs = arguments, logs, arguments.max_jobs
        self._queued: set[str] = set()
        self._asked_at, self._pause = 0.0, _FIRST_PAUSE_SECONDS

    def close(self) -> None:
        if self._pending:
            _call("scancel", *map(str, self._pending))

    def _is_pending(self, taskid: int) -> bool:
        """Nipype would ask Slurm once for every job."""
        if time.monotonic() > self._asked_at + self._pause:
            queue = _call("squeue", "--all", "--noheader", "--format=%A", f"--user={os.getuid()}")
            if queue.returncode:
                _log.warning("Still waiting, as Slurm does not answer: %s", queue.stderr.strip())
            else:
                self._queued = set(queue.stdout.split())
            self._asked_at = time.monotonic()
            self._pause = min(1.2 * self._pause, _LONGEST_PAUSE_SECONDS)
        return str(taskid) in self._queued

    def _submit_batchtask(self, scriptfile: str, node: Node) -> int | None:
        if len(self._pending) >= self.max_jobs:
            return None
        self._logs.mkdir(parents=True, exist_ok=True)
        arguments, entry = self._arguments, getattr(node.interface, "entry", None)
        own = f"{arguments.sbatch_args} {arguments.gpu_sbatch_args if node.is_gpu_node() else ''}"
        memory = f"--mem={math.ceil(1024 * _MEMORY_MARGIN * node.mem_gb)}M"
        answer = _call(
            "sbatch",
            "--parsable",
            f"--job-name={f'{entry.step}.{entry.owner}' if entry else node.name}",
            f"--output={str(self._logs).replace('%', '%%')}/%j.log",
            f"--cpus-per-task={node.n_procs}",
            *([memory] if arguments.request_memory and "--mem-per" not in own else []),
            # The user's come last, where they overrule the node's.
            *shlex.split(own),
            scriptfile,
        )
        if answer.returncode and self._pending:
            # Sites limit a user's jobs, so it may be accepted when another has ended.
            self.max_jobs = len(self._pending)
            return None
        if answer.returncode:
            complaint = " ".join(answer.stderr.replace("sbatch: error:", "").split())
            raise SettingsError(f"--use-plugin: Slurm refused a job: {complaint}")
        number = int(answer.stdout.split()[-1].partition(";")[0])
        self._pending[number], self._pause = node.output_dir(), _FIRST_PAUSE_SECONDS
        self._queued.add(str(number))
        return number

    def _get_result(self, taskid: int) -> Any:
        report = super()._get_result(taskid)
        if report and report["traceback"] and not report["result"]:
            self._clear_task(taskid)
            raise OdfGlowError(
                f"job {taskid} ended without a result, most often at its limit of time or memory; "
                f"see {self._logs / f'{taskid}.log'}"
            )
        return report


def _call(*command: str) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, capture_output=True, text=True, check=False)
