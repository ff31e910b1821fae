"""Taking turns on a job's GPUs."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

import torch

from bids_odfglow.io.files import locked

card_locks = ContextVar[tuple[Path, ...]]("card_locks", default=())
"""A lock file for each card that this process shares with others."""

_RETRY_SECONDS = 0.05


@contextmanager
def occupying(device: torch.device) -> Iterator[torch.device]:
    """The first card that is free, to this process alone. The CPU, or a named card, is as it is."""
    if device.type != "cuda" or device.index is not None or not card_locks.get():
        yield device
        return
    with ExitStack() as stack:
        while (index := _take_a_card(stack)) is None:
            time.sleep(_RETRY_SECONDS)
        stack.callback(torch.cuda.empty_cache)
        yield torch.device("cuda", index)


def showing_only(card: torch.device) -> dict[str, str]:
    """The environment in which another program finds this card and no other."""
    if card.index is None:
        return {}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return {"CUDA_VISIBLE_DEVICES": visible.split(",")[card.index] if visible else str(card.index)}


def _take_a_card(stack: ExitStack) -> int | None:
    for index, lock in enumerate(card_locks.get()):
        with suppress(TimeoutError):
            stack.enter_context(locked(lock, wait=False))
            return index
    return None
