"""Worker processes on this machine, whose deaths fail one node each.

Nipype's MultiProc waits for ever on a worker that was killed. Here each has a pipe of its own,
which closes when it dies.
"""

import logging
import multiprocessing
import os
import signal
import threading
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path

import psutil
from nipype import Node
from tqdm import tqdm

from bids_odfglow.pipeline.engine.nodes import Stop
from bids_odfglow.pipeline.engine.resources import Resources


class Workers:
    """Runs nodes for as long as processors, memory and the GPU are free."""

    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._idle: list[_Worker] = []
        self._busy: dict[_Worker, Node] = {}

    @property
    def is_full(self) -> bool:
        return len(self._busy) >= self._resources.processors

    def start(self, node: Node) -> bool:
        """Whether there was room. A node that asks for more than there is still runs, alone."""
        nodes, on_gpu = [node, *self._busy.values()], node.is_gpu_node()
        if self._busy and (
            sum(each.n_procs for each in nodes) > self._resources.processors
            or sum(each.mem_gb for each in nodes) > self._resources.memory_gb
            or (on_gpu and any(each.is_gpu_node() for each in nodes[1:]))
        ):
            return False
        self._idle = [worker for worker in self._idle if worker.process.is_alive()]
        # Every process that has used the GPU keeps some of its memory, so few should.
        self._idle.sort(key=lambda worker: worker.used_gpu == on_gpu)
        worker = self._idle.pop() if self._idle else _Worker()
        worker.used_gpu |= on_gpu
        self._busy[worker] = node
        with suppress(ConnectionError):
            worker.pipe.send((node.interface, Path(node.output_dir())))
        return True

    def collect(self) -> list[tuple[Node, object]]:
        """Wait until nodes end, and give each with its result or its `Stop`."""
        ready, ended = wait([worker.pipe for worker in self._busy]), []
        for worker in [worker for worker in self._busy if worker.pipe in ready]:
            try:
                ending = worker.pipe.recv()
                self._idle.append(worker)
            except (EOFError, OSError):
                worker.process.join()
                ending = Stop(_cause_of_death(worker.process.exitcode))
            ended.append((self._busy.pop(worker), ending))
        return ended

    def close(self) -> None:
        """End the workers. One that is training saves a checkpoint first."""
        workers = [*self._idle, *self._busy]
        for worker in workers:
            if worker.process.is_alive():
                _end_programs_of(worker.process.pid)
                worker.process.terminate()
            worker.pipe.close()
        for worker in workers:
            worker.process.join()


class _Worker:
    def __init__(self) -> None:
        # A process that forks after torch has run can hang.
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs,))
        self.used_gpu = False
        self.process.start()
        theirs.close()


def _serve(pipe: Connection) -> None:
    # Ctrl-C reaches the parent too, which then ends its workers in good order.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.getLogger("nipype").handlers = [logging.NullHandler()]
    # tqdm's own lock is a semaphore, which a terminated worker would leak with a warning.
    tqdm.set_lock(threading.RLock())
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(EOFError, ConnectionError):
        while True:
            step, folder = pipe.recv()
            try:
                folder.mkdir(parents=True, exist_ok=True)
                ending = step.run(cwd=folder).outputs.result
            except Exception as error:
                ending = Stop.of(error)
            pipe.send(ending)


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


def _cause_of_death(status: int | None) -> str:
    if status == -signal.SIGKILL:
        advice = "give the job more, or lower --nprocs"
        return f"its process was killed, most often for lack of memory; {advice}"
    how = signal.strsignal(-status) if status and status < 0 else f"exit status {status}"
    return f"its process ended early ({how}); the same command tries it again"
