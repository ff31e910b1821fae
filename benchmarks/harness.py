"""Timing, peak memory, and the row that each comparison prints."""

import importlib
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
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

    @property
    def ratio(self) -> float:
        return self.peer_seconds / self.seconds

    @property
    def passes(self) -> bool:
        return self.agrees and (self.goal is None or self.ratio >= self.goal)

    def __str__(self) -> str:
        goal = "" if self.goal is None else f" (goal {self.goal:g}x)"
        verdict = "ok  " if self.passes else "SLOW" if self.agrees else "DIFFERS"
        return (
            f"{verdict} {self.work}: {self.seconds:.3g} s, {self.peak_gib:.1f} GiB | "
            f"{self.peer}: {self.peer_seconds:.3g} s | {self.ratio:.3g}x{goal}"
            + (f" | {self.note}" if self.note else "")
        )


def measure(work: Callable[[], Any], repeats: int = 1) -> Measurement:
    """The fastest of some calls, the most memory that any held, and the last one's value."""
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
        for _ in range(repeats):
            start = time.perf_counter()
            value = work()
            seconds.append(time.perf_counter() - start)
    finally:
        done.set()
        watcher.join()
    return Measurement(min(seconds), max(peak) / 2**30, value)


def run_topic(topic: str, long: bool) -> bool:
    passes = True
    for row in importlib.import_module(f"benchmarks.{topic}").run(long):
        print(row, flush=True)
        passes &= row.passes
    return passes
