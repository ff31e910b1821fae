import errno
import fcntl
import os
import resource
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from bids_odfglow.errors import InputError
from bids_odfglow.io.derivatives.jobs import job_in, remove_work
from bids_odfglow.io.files import locked, replacing
from bids_odfglow.io.formats.working_files import staged_permutations
from bids_odfglow.records.group import Contrast
from tests.outputs import leftovers_in

WRITER = """
import sys
from pathlib import Path
from bids_odfglow.io.files import replacing
from bids_odfglow.io.derivatives.jobs import job_in
from bids_odfglow.io.files import locked

out = Path(sys.argv[1])
with job_in(out, out / "work") as job, replacing(out / sys.argv[2]) as partial:
    job.scratch.mkdir(parents=True)
    partial.write_text("whole")
    print(flush=True)
    sys.stdin.read()
    job.scratch.rmdir()
"""


@contextmanager
def writing(out, name):
    """Another job, which is halfway through a file until the block ends."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, out, name], **pipes) as process:
        process.stdout.readline()
        yield process


def run_a_job(out, clean=False):
    with job_in(out, out / "work") as job:
        if clean:
            remove_work(job)


def test_a_dead_jobs_leftovers_go_and_a_live_ones_stay(tmp_path):
    with writing(tmp_path, "live.txt"):
        live = leftovers_in(tmp_path)
        with writing(tmp_path, "deep/dead.txt") as dead:
            dead.kill()
            dead.wait()
        assert len(leftovers_in(tmp_path)) == 2 * len(live) == 6
        run_a_job(tmp_path, clean=True)
        assert leftovers_in(tmp_path) == live
    assert [path.name for path in tmp_path.rglob("*.txt")] == ["live.txt"]
    run_a_job(tmp_path, clean=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["deep", "live.txt", "logs"]


def test_the_design_of_a_killed_group_test_goes_with_its_leftovers(tmp_path):
    work, contrast = tmp_path / "work", Contrast("sex", (), ("income",), ())
    with job_in(tmp_path, work) as job, staged_permutations(work, contrast, "design"):
        (staged,) = work.rglob("*.pickle")
    staged.write_text("as a killed job leaves it, beside its own folder")
    (tmp_path / "logs" / "jobs" / job.name).mkdir()
    run_a_job(tmp_path)
    assert not staged.exists()


def test_cleaning_spares_the_checkpoint_of_a_job_that_ran_out_of_time(tmp_path):
    (checkpoint := tmp_path / "work" / "checkpoints" / "fold-1-0.pt").parent.mkdir(parents=True)
    checkpoint.touch()
    run_a_job(tmp_path, clean=True)
    assert checkpoint.exists()


def test_a_job_on_another_host_counts_as_dead_only_after_a_long_silence(tmp_path):
    with writing(tmp_path, "file.txt") as other:
        other.kill()
        other.wait()
    (sign,) = tmp_path.glob("logs/jobs/*/*@*")
    sign = sign.rename(sign.with_name("0@elsewhere"))
    run_a_job(tmp_path)
    assert len(leftovers_in(tmp_path)) == 3
    os.utime(sign, (0, 0))
    run_a_job(tmp_path)
    assert not leftovers_in(tmp_path)


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_file_system_without_locks_is_refused(tmp_path, monkeypatch, number):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    with pytest.raises(InputError, match="has no file locks"), locked(tmp_path / "lock"):
        pass


@pytest.mark.parametrize(
    "save",
    [
        lambda path, values: path.write_bytes(values.numpy().tobytes()),
        lambda path, values: np.save(path, values.numpy()),
        lambda path, values: torch.save(values, path),
        lambda path, values: save_file({"values": values}, path),
    ],
)
def test_any_library_that_runs_out_of_room_says_so_and_spares_the_old_file(tmp_path, save):
    path, limits = tmp_path / "values.npy", resource.getrlimit(resource.RLIMIT_FSIZE)
    path.write_text("old")
    resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large") as raised, replacing(path) as partial:
            save(partial, torch.zeros(500_000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.filename == str(path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]
