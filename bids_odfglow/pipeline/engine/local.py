"""Nipype's MultiProc, made to outlive a killed worker and to keep its workers between workflows."""

import logging
import multiprocessing
import os
import signal
import threading
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any

import numpy as np
import psutil
from nipype import Node
from nipype.pipeline.plugins import MultiProcPlugin
from tqdm import tqdm

from bids_odfglow.errors import OdfGlowError
from bids_odfglow.pipeline.engine.resources import Resources
from bids_odfglow.pipeline.engine.step import StepNode


class LocalPlugin(MultiProcPlugin):  # type: ignore[misc]
    """A process that dies breaks its whole pool, so each worker is a pool of its own."""

    def __init__(self, resources: Resources) -> None:
        limits = {"n_procs": resources.processors, "memory_gb": resources.memory_gb}
        # MultiProc counts a GPU node's threads as cards, so `_sort_jobs` counts the cards instead.
        options = {"n_gpu_procs": resources.processors, "raise_insufficient": False}
        super().__init__(limits | options)
        self.pool.shutdown()
        self._cards = resources.cards
        self._idle: list[Worker] = []
        self._busy: dict[int, tuple[Worker, Future[None]]] = {}

    def close(self) -> None:
        """End the workers. One that is training saves a checkpoint first."""
        workers = [*self._idle, *(worker for worker, _ in self._busy.values())]
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.shutdown()

    def _send_procs_to_workers(self, updatehash: bool = False, graph: Any = None) -> None:
        """Cached steps need no room. In place of polling, this waits for a worker."""
        finished = np.sum(self.proc_done & ~self.proc_pending)
        for jobid in np.flatnonzero(~self.proc_done & np.asarray(self.depidx.sum(0) == 0)):
            if isinstance(node := self.procs[jobid], StepNode) and node.is_cached()[0]:
                self.proc_done[jobid] = True
                self._task_finished_cb(jobid, cached=True)
        super()._send_procs_to_workers(updatehash, graph)
        if finished == np.sum(self.proc_done & ~self.proc_pending):
            wait([future for _, future in self._busy.values()], return_when=FIRST_COMPLETED)

    def _sort_jobs(self, jobids: Any, scheduler: str | None = None) -> list[int]:
        """Whoever is begun is finished first, so that a time limit leaves whole participants."""
        ordered = sorted(jobids, key=lambda jobid: not self.procs[jobid].input_source)
        free = self._cards - sum(_needs_a_card(self.procs[x]) for _, x in self.pending_tasks)
        waiting = set([jobid for jobid in ordered if _needs_a_card(self.procs[jobid])][free:])
        return [jobid for jobid in ordered if jobid not in waiting]

    def _submit_job(self, node: Node, updatehash: bool = False) -> int:
        self._idle = [worker for worker in self._idle if worker.is_alive()]
        # Every process that has used a GPU keeps some of its memory, so few should.
        self._idle.sort(key=lambda worker: worker.used_gpu == node.is_gpu_node())
        worker = self._idle.pop() if self._idle else Worker()
        worker.used_gpu |= node.is_gpu_node()
        self._taskid: int = self._taskid + 1
        self._busy[self._taskid] = worker, worker.submit(_run, node)
        return self._taskid

    def _get_result(self, taskid: int) -> dict[str, None] | None:
        """Nipype takes whatever is raised here as this node's failure."""
        worker, future = self._busy[taskid]
        if not future.done():
            return None
        del self._busy[taskid]
        if isinstance(future.exception(), BrokenProcessPool):
            raise OdfGlowError(worker.cause_of_death())
        self._idle.append(worker)
        return {"result": future.result(), "traceback": None}

    def _clear_task(self, taskid: int) -> None:
        pass

    def _postrun_check(self) -> None:
        pass


class Worker(ProcessPoolExecutor):
    def __init__(self) -> None:
        # A process that forks after torch has run can hang.
        super().__init__(1, multiprocessing.get_context("spawn"), initializer=_start_worker)
        self.submit(int)
        (self._process,) = self._processes.values()
        self.used_gpu = False

    def is_alive(self) -> bool:
        return self._process.is_alive()

    def terminate(self) -> None:
        if self.is_alive():
            _end_programs_of(self._process.pid)
            self._process.terminate()

    def cause_of_death(self) -> str:
        self.shutdown()
        if (status := self._process.exitcode) == -signal.SIGKILL:
            advice = "give the job more, or lower --nprocs"
            return f"its process was killed, most often for lack of memory; {advice}"
        how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
        return f"its process ended early ({how}); the same command tries it again"


def _needs_a_card(node: Node) -> bool:
    return bool(node.is_gpu_node()) and getattr(node.interface, "gpu_use", "") != "in part"


def _run(node: Node) -> None:
    node.run()


def _start_worker() -> None:
    # Ctrl-C reaches the parent too, which then ends its workers in good order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("nipype").handlers = [logging.NullHandler()]
    # tqdm's own lock is a semaphore, which a terminated worker would leak with a warning.
    tqdm.set_lock(threading.RLock())
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        _end_programs_of(os.getpid())
        os._exit(1)


def _end_programs_of(pid: int | None) -> None:
    """An eddy that nobody waits for would run on for hours."""
    with suppress(psutil.Error):
        for program in psutil.Process(pid).children(recursive=True):
            program.terminate()
