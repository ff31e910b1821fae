"""The processors, memory and device that this job may use, which are not always the host's."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil
import torch

from bids_odfglow.errors import SettingsError
from bids_odfglow.settings import Device, Settings

_MOST_THREADS = 8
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

    @classmethod
    def of(cls, settings: Settings) -> Self:
        processors = settings.nprocs or available_processors()
        threads = min(settings.omp_nthreads or _MOST_THREADS, processors)
        memory_gb = settings.mem_mb / 1024 if settings.mem_mb else available_memory_gb()
        return cls(
            processors,
            threads,
            memory_gb,
            choose_device(settings.device),
            settings.omp_nthreads is not None,
        )

    def threads_among(self, nodes: int) -> int:
        """Threads for each of several long nodes, which finish soonest side by side."""
        return (
            self.threads
            if self.threads_chosen
            else min(self.threads, max(1, self.processors // nodes))
        )

    def threads_for(self, values: int) -> int:
        """Threads for a node that works on this many numbers. Small ones run side by side."""
        return min(self.threads, math.ceil(max(values, 1) / _VALUES_A_THREAD))


def memory_gb_for(values: int, copies: float = 1.0) -> float:
    """A worker with its libraries, holding this many single-precision numbers."""
    return 0.6 + copies * values * 4 / 2**30


def choose_device(device: Device) -> str:
    if device == "cpu" or torch.cuda.is_available():
        return "cpu" if device == "cpu" else "cuda"
    if device == "cuda":
        raise SettingsError(
            "--device cuda: torch finds no GPU; ask the scheduler for one, "
            "pass --nv to Singularity, or use --device cpu"
        )
    return "cpu"


def available_processors() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    limits += [_slurm("CPUS_PER_TASK") or _slurm("CPUS_ON_NODE")]
    limits += [math.ceil(int(quota) / int(period)) for quota, period in _cgroup("cpu.max")]
    return min(limit for limit in limits if limit)


def available_memory_gb() -> float:
    megabytes = _slurm("MEM_PER_NODE") or _slurm("MEM_PER_CPU") * available_processors()
    limits = [psutil.virtual_memory().total, megabytes * 2**20]
    limits += [int(limit) for (limit,) in _cgroup("memory.max")]
    return min(limit for limit in limits if limit) / 2**30


def _slurm(name: str) -> int:
    return int(os.environ.get(f"SLURM_{name}", 0))


def _cgroup(name: str) -> list[list[str]]:
    """The limits set on this process's control group (version 2) and on those above it."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return []
    group = Path(membership.read_text().rpartition("0::/")[2].strip())
    files = [Path("/sys/fs/cgroup", folder, name) for folder in (group, *group.parents)]
    limits = [file.read_text().split() for file in files if os.path.exists(file)]  # noqa: PTH110
    return [limit for limit in limits if limit[0] != "max"]
