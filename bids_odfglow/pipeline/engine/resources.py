"""The processors, memory and device that this job may use, which are not always the host's."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch

from bids_odfglow.pipeline.engine.devices import choose_device
from bids_odfglow.pipeline.engine.plugins import read_plugin
from bids_odfglow.settings import Settings

_MOST_THREADS = 8
_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_VALUES_A_THREAD = 30_000_000


@dataclass(frozen=True)
class Resources:
    processors: int
    threads: int
    """The most that one node may use."""
    memory_gb: float
    device: str
    threads_chosen: bool = False
    """Whether the user set `threads`."""
    cards: int = 0
    """The GPUs that the workers on this machine share."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        plugin = read_plugin(settings.use_plugin)
        if plugin.submits_jobs:
            # Each node is a job of its own, so what this machine has does not matter.
            processors = settings.nprocs or settings.omp_nthreads or _MOST_THREADS
            device = "cuda" if settings.device == "cuda" else "cpu"
        else:
            processors = settings.nprocs or plugin.arguments.n_procs or available_processors()
            device = choose_device(settings.device)
        threads = min(settings.omp_nthreads or _MOST_THREADS, processors)
        chosen_gb = settings.mem_mb / 1024 if settings.mem_mb else plugin.arguments.memory_gb
        memory_gb = chosen_gb or available_memory_gb()
        is_shared = device == "cuda" and not plugin.submits_jobs
        cards = max(torch.cuda.device_count(), 1) if is_shared else 0
        return cls(processors, threads, memory_gb, device, settings.omp_nthreads is not None, cards)

    def threads_among(self, nodes: int) -> int:
        """Threads for each of several long nodes, which finish soonest side by side."""
        return (
            self.threads
            if self.threads_chosen
            else min(self.threads, max(1, self.processors // nodes))
        )


def threads_for(values: int, most: int) -> int:
    """Threads for a node that works on this many numbers. Small ones run side by side."""
    return min(most, math.ceil(max(values, 1) / _VALUES_A_THREAD))


def memory_gb_for(values: int, copies: float = 1.0) -> float:
    """A worker with its libraries, holding this many single-precision numbers."""
    return 0.6 + copies * values * 4 / 2**30


def available_processors() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    limits += [_slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE")]
    for group in _control_groups("cpu"):
        quota = _numbers(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        limits += [math.ceil(quota[0] / quota[1])] if len(quota) == 2 else []
    return min(limit for limit in limits if limit)


def available_memory_gb() -> float:
    processors = _slurm("CPUS_ON_NODE") or available_processors()
    megabytes = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * processors
    limits = [psutil.virtual_memory().total, megabytes * 2**20]
    for group in _control_groups("memory"):
        limits += _numbers(group, "memory.max", "memory.limit_in_bytes")
    return min(limit for limit in limits if limit) / 2**30


def _slurm(name: str) -> int:
    value = os.environ.get(f"SLURM_{name}", "")
    return int(value) if value.isdecimal() else 0


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it, in versions 1 and 2."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (_CGROUPS / controllers / each for each in (group, *group.parents))


def _numbers(group: Path, *names: str) -> list[int]:
    """What a group's files hold, less `max` and -1, which stand for no limit."""
    files = [group / name for name in names if os.access(group / name, os.R_OK)]
    return [int(word) for file in files for word in file.read_text().split() if word.isdecimal()]
