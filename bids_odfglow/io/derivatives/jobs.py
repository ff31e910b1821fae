"""How jobs share an output folder: claims, signs of life, and clearing up after the dead.

Each process at work for a job holds a locked file, its sign, in OUT/logs/jobs/<job>. The system
drops the lock when the process dies, however it dies.
"""

import json
import logging
import os
import shutil
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from bids_odfglow.io.files import PARTIAL, locked, write_json, writer

CHECKPOINTS = "checkpoints"
"""Within the work folder."""

_HEARTBEAT_SECONDS = 60
_SILENCE_SECONDS = 900
_RETRY_SECONDS = 1
_CLAIM = "claim.json"

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Claim:
    """What a job will write. Jobs that would write the same files differently take turns."""

    settings: str = ""
    participants: tuple[str, ...] = ()
    """Empty for everyone."""

    def conflicts_with(self, other: "Claim") -> bool:
        mine, theirs = set(self.participants), set(other.participants)
        return self.settings != other.settings and bool(mine & theirs or not (mine and theirs))


@dataclass(frozen=True)
class Job:
    """One run of a command, with its workers."""

    out: Path
    work: Path
    name: str

    @property
    def scratch(self) -> Path:
        """The folder of its nodes, which no other job uses."""
        return self.work / f"nodes-{self.name}"

    @contextmanager
    def attending(self) -> Iterator[None]:
        """Show that this process is at work for the job."""
        sign = self._signs / f"{uuid.uuid4().hex[:8]}@{socket.gethostname()}"
        left, before = threading.Event(), writer.set(self.name)

        def beat() -> None:
            while not left.wait(_HEARTBEAT_SECONDS):
                with suppress(OSError):
                    os.utime(sign)

        try:
            with locked(sign):
                threading.Thread(target=beat, daemon=True).start()
                yield
        finally:
            left.set()
            writer.reset(before)
            with suppress(OSError):
                sign.unlink()

    @property
    def _signs(self) -> Path:
        return _register(self.out) / self.name

    def _is_alive(self) -> bool:
        return any(map(_shows_life, self._signs.glob("*@*")))

    def _holds_up(self, claim: Claim) -> bool:
        with suppress(FileNotFoundError, ValueError):
            own = Claim(**json.loads((self._signs / _CLAIM).read_bytes()))
            return own.conflicts_with(claim) and self._is_alive()
        return False

    def _begin(self, claim: Claim, stack: ExitStack) -> bool:
        with _admitting_none(self.out):
            if any(other._holds_up(claim) for other in self._others()):
                return False
            stack.enter_context(self.attending())
            write_json(self._signs / _CLAIM, asdict(claim))
            return True

    def _others(self) -> list["Job"]:
        names = {folder.name for folder in _register(self.out).glob("*/")} - {self.name}
        return [Job(self.out, self.work, name) for name in names]

    def _clear_up_after_the_dead(self) -> None:
        suspects = [job for job in self._others() if not job._is_alive()]
        # A job that is just starting has a folder, but no sign yet.
        with _admitting_none(self.out):
            dead = [job for job in suspects if not job._is_alive()]
        _remove_leftovers(dead)


@contextmanager
def job_in(out: Path, work: Path, claim: Claim | None = None) -> Iterator[Job]:
    """A job of this process, begun once no living job has a claim that conflicts with its own."""
    job, claim = Job(out, work, uuid.uuid4().hex[:12]), claim or Claim()
    try:
        with ExitStack() as stack:
            if not job._begin(claim, stack):
                _log.info("Waiting for a run with other settings to finish in %s", out)
                while not job._begin(claim, stack):
                    time.sleep(_RETRY_SECONDS)
            job._clear_up_after_the_dead()
            yield job
    finally:
        # A sign that is still there is that of a worker that was killed.
        with suppress(OSError):
            if not any(job._signs.glob("*@*")):
                shutil.rmtree(job._signs)
            elif not job._is_alive():
                _remove_leftovers([job])


def remove_work(job: Job) -> None:
    """Remove the work folder, unless another job may be using it or will resume from it."""
    with _admitting_none(job.out):
        if any(other._is_alive() for other in job._others()):
            return
        if any((job.work / CHECKPOINTS).glob("*.pt")):
            _log.info("Keeping %s, as it holds unfinished training.", job.work)
            return
        shutil.rmtree(job.work, ignore_errors=True)
        if job.work.parent == job.out / "work":
            with suppress(OSError):
                job.work.parent.rmdir()


def _register(out: Path) -> Path:
    return out / "logs" / "jobs"


@contextmanager
def _admitting_none(out: Path) -> Iterator[None]:
    with locked(_register(out) / "start.lock"):
        yield


def _shows_life(sign: Path) -> bool:
    try:
        # Some file systems show a lock only to the host that holds it.
        elsewhere = sign.name.partition("@")[2] != socket.gethostname()
        if time.time() - sign.stat().st_mtime < _SILENCE_SECONDS and elsewhere:
            return True
        with locked(sign, wait=False):
            return False
    except FileNotFoundError:
        return False
    except OSError:
        return True


def _remove_leftovers(dead: list[Job]) -> None:
    prefixes = tuple(f"{PARTIAL}-{job.name}-" for job in dead)
    for top in {folder for job in dead for folder in (job.out, job.work)}:
        for folder, _, names in os.walk(top):
            for name in names:
                if name.startswith(prefixes):
                    Path(folder, name).unlink(missing_ok=True)
    for job in dead:
        shutil.rmtree(job.scratch, ignore_errors=True)
        shutil.rmtree(job._signs, ignore_errors=True)
