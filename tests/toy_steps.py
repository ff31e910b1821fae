"""Steps that do next to nothing, or die in the ways that real ones do."""

import errno
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import threadpoolctl
import torch

from bids_odfglow.errors import DataError
from bids_odfglow.io.files import replacing, write_text
from bids_odfglow.io.gpus import occupying


@dataclass(frozen=True)
class Made:
    path: Path
    when: float


def shout(source: Path, fate: str, out: Path) -> Made:
    path = out / f"{source.stem}.txt"
    with replacing(path) as partial:
        partial.write_text(source.read_text().upper())
        if fate == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fate == "refused":
            raise DataError("too quiet")
        if fate == "bug":
            raise ZeroDivisionError("by mistake")
        if fate == "full":
            raise OSError(errno.ENOSPC, "No space left on device")
        if fate == "overtaken":
            source.write_text("newer")
    return Made(path, time.time())


def echo(made: Made) -> Made:
    return Made(write_text(made.path.with_suffix(".echo"), made.path.read_text()), time.time())


def hold_a_card(folder: Path, device: torch.device) -> tuple[int, float, float]:
    """Stay on a card until two steps have arrived."""
    with occupying(device) as card:
        began = time.time()
        (folder / str(os.getpid())).touch()
        while len(list(folder.iterdir())) < 2:
            time.sleep(0.01)
        time.sleep(0.2)
        return card.index, began, time.time()


def count_threads() -> tuple[int, ...]:
    import scipy.linalg  # noqa: F401

    pools = (pool["num_threads"] for pool in threadpoolctl.threadpool_info())
    return torch.get_num_threads(), int(os.environ["OMP_NUM_THREADS"]), *pools
