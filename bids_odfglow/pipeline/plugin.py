"""A Nipype plugin that runs a graph in local worker processes, and survives their deaths.

Nipype's MultiProc waits for ever on a worker that was killed, and polls. Here each worker has a
pool of its own, so a death fails one node, and the scheduler sleeps until a node ends.
"""

import logging
import multiprocessing
import os
import signal
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from graphlib import TopologicalSorter
from pathlib import Path
from traceback import format_exception
from typing import Any

from nipype import Node
from nipype.pipeline.plugins.base import PluginBase
from nipype.pipeline.plugins.tools import report_crash
from tqdm import tqdm

from bids_odfglow.pipeline.nodes import REASON_FILE, Step
from bids_odfglow.pipeline.resources import Resources

_KILLED = (
    "its process was killed, most often for lack of memory; give the job more, or lower --nprocs"
)


class LocalPlugin(PluginBase):  # type: ignore[misc]
    """Runs nodes as soon as their inputs, processors, memory and the GPU are free."""

    def __init__(self, resources: Resources, plugin_args: dict[str, object]) -> None:
        super().__init__(plugin_args)
        self.resources = resources
        self._idle: list[ProcessPoolExecutor] = []
        self._running: dict[Future[None], tuple[Node, ProcessPoolExecutor]] = {}

    def run(self, graph: Any, config: dict[str, Any], updatehash: bool = False) -> None:
        order = TopologicalSorter({node: graph.predecessors(node) for node in graph})
        order.prepare()
        waiting: list[Node] = []
        while (ready := order.get_ready()) or waiting or self._running:
            for node in ready:
                if _is_quick(node):
                    self._finish(node, _run_here(node), order)
                else:
                    waiting.append(node)
            waiting = [node for node in waiting if not self._start_if_it_fits(node)]
            for future in wait(self._running, 0 if ready else None, FIRST_COMPLETED).done:
                node, worker = self._running.pop(future)
                if isinstance(future.exception(), BrokenProcessPool):
                    Path(node.output_dir()).mkdir(parents=True, exist_ok=True)
                    Path(node.output_dir(), REASON_FILE).write_text(_KILLED)
                else:
                    self._idle.append(worker)
                self._finish(node, future.exception(), order)

    def close(self) -> None:
        """End the workers. One that is training saves a checkpoint first."""
        for process in multiprocessing.active_children():
            process.terminate()
        for worker in (*self._idle, *(worker for _, worker in self._running.values())):
            worker.shutdown(cancel_futures=True)

    def _start_if_it_fits(self, node: Node) -> bool:
        nodes = [node, *(other for other, _ in self._running.values())]
        # A node that asks for more than there is still runs, alone.
        if len(nodes) > 1 and (
            sum(other.n_procs for other in nodes) > self.resources.processors
            or sum(other.mem_gb for other in nodes) > self.resources.memory_gb
            or sum(other.is_gpu_node() for other in nodes) > 1
        ):
            return False
        while True:
            worker = self._idle.pop() if self._idle else _new_worker()
            try:
                self._running[worker.submit(_run, node)] = node, worker
            except BrokenProcessPool:
                continue
            return True

    def _finish(
        self, node: Node, error: BaseException | None, order: TopologicalSorter[Node]
    ) -> None:
        if error is None:
            order.done(node)
        else:
            report_crash(node, traceback=format_exception(error))
        self._status_callback(node, "exception" if error else "end")


def _is_quick(node: Node) -> bool:
    """Whether the node only passes values on, or has its result already."""
    if not isinstance(node.interface, Step):
        return True
    node._get_inputs()
    return node.interface.recall() is not None


def _run(node: Node) -> None:
    node.run()


def _run_here(node: Node) -> Exception | None:
    try:
        node.run()
    except Exception as error:
        return error
    return None


def _new_worker() -> ProcessPoolExecutor:
    # A process that forks after torch has run can hang.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare_worker)


def _prepare_worker() -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    # Ctrl-C reaches the parent too, which then ends its workers in good order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("nipype").handlers = [logging.NullHandler()]
    # tqdm's own lock is a semaphore, which a terminated worker would leak with a warning.
    tqdm.set_lock(threading.RLock())
    threading.Thread(target=end_with_parent, daemon=True).start()
