"""Keeping a GPU busy in training: one launch a step, while the next batch is being made."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from threading import get_ident

import torch
from torch import Tensor

from bids_odfglow.flow.examples import Batch

_REHEARSALS = 2


class CapturedStep:
    """Replays a function of batches of one shape as a CUDA graph, which needs no compiler."""

    def __init__(self, function: Callable[[Batch], Tensor], noise: torch.Generator) -> None:
        self._function, self._noise = function, noise
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, batch: Batch) -> Tensor:
        # The last step may still be reading the last batch, whose memory is about to be freed.
        torch.cuda.current_stream().synchronize()
        self._graph = self._graph or self._capture(batch)
        self._latest = batch
        for slot, values in zip(self._slots.tensors(), batch.tensors(), strict=True):
            slot.copy_(values)
        self._graph.replay()
        return self._result

    def _capture(self, batch: Batch) -> torch.cuda.CUDAGraph:
        state, graph = self._noise.get_state(), torch.cuda.CUDAGraph()
        # Libraries choose their kernels, and caches fill, on the first calls.
        with beside_the_card(batch.source.device):
            for _ in range(_REHEARSALS):
                self._function(batch)
        graph.register_generator_state(self._noise)
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            self._slots, self._result = batch, self._function(batch)
        self._noise.set_state(state)
        return graph


@contextmanager
def beside_the_card(device: torch.device) -> Iterator[None]:
    """On a GPU, work on this thread's side stream, without waiting for the step in flight."""
    if device.type != "cuda":
        yield
        return
    stream = _side_stream(device, get_ident())
    with torch.cuda.stream(stream):
        yield
    stream.synchronize()


@cache
def _side_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
