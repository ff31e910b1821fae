"""Timing, peak memory, and the row that each comparison prints."""

import importlib
import logging
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_gib: float
    """Of this process and its children together."""
    value: Any


@dataclass(frozen=True)
class Row:
    """One comparison. Where the peer ran on part of the input, its seconds are scaled to all."""

    work: str
    peer: str
    seconds: float
    peer_seconds: float
    goal: float | None
    """The least acceptable ratio. For a time budget, the peer's seconds are the budget."""
    peak_gib: float
    agrees: bool = True
    note: str = ""
    most_gib: float | None = None

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def verdict(self) -> str:
        if not self.agrees:
            return "DIFFERS"
        if self.most_gib and self.peak_gib >= self.most_gib:
            return "LARGE"
        return "SLOW" if self.goal and self.ratio < self.goal else "ok"

    def __str__(self) -> str:
        goal = f" (goal {self.goal:g}x)" if self.goal else ""
        limit = f" (limit {self.most_gib:.3g})" if self.most_gib else ""
        return (
            f"{self.verdict:4} {self.work}: {self.seconds:.3g} s, {self.peak_gib:.1f} GiB{limit} | "
            f"{self.peer}: {self.peer_seconds:.3g} s | {self.ratio:.3g}x{goal}"
            + (f" | {self.note}" if self.note else "")
        )


def measure(work: Callable[[], Any], repeats: int = 1) -> Measurement:
    """The fastest of some calls, the most memory that any held, and the last one's value.

    Work that is repeated goes on for a second at least, as idle cores take a while to join in.
    """
    import psutil

    process, done, peak = psutil.Process(), threading.Event(), [0]

    def watch() -> None:
        while True:
            try:
                family = [process, *process.children(recursive=True)]
                peak.append(sum(member.memory_info().rss for member in family))
            except psutil.NoSuchProcess:
                continue
            if done.wait(0.1):
                return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    seconds = []
    try:
        while len(seconds) < repeats or (repeats > 1 and sum(seconds) < 1):
            start = time.perf_counter()
            value = work()
            seconds.append(time.perf_counter() - start)
    finally:
        done.set()
        watcher.join()
    return Measurement(min(seconds), max(peak) / 2**30, value)


def installed(program: str) -> Path:
    return Path(sys.executable).with_name(program)


def budget(
    work: str, command: list[Any], seconds: float, gib: float | None = None, repeats: int = 1
) -> Row:
    """One of our commands beside its budget. The memory is that of its processes alone."""
    line, idle = [installed(command[0]), *command[1:]], measure(lambda: None)
    ran = measure(lambda: subprocess.run(line, check=True, capture_output=True), repeats)
    return Row(
        work, "its budget", ran.seconds, seconds, 1, ran.peak_gib - idle.peak_gib, most_gib=gib
    )


def run_topic(topic: str, long: bool) -> bool:
    passes = True
    # DIPY's registration reports every step.
    logging.disable(logging.WARNING)
    for row in importlib.import_module(f"benchmarks.{topic}").run(long):
        print(row, flush=True)
        passes &= row.verdict == "ok"
    return passes
