"""A Slurm cluster of one node on loopback, and a cohort with its results from a single process."""

import os
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from bids_odfglow.cli.app import main
from bids_odfglow.simulate.cohort import simulate_cohort
from bids_odfglow.simulate.options import CohortSettings
from tests.cluster.study import QUICK, wait_for
from tests.conftest import missing
from tests.outputs import results_in

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
MinJobAge=3600
ReturnToService=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=16000
PartitionName=debug Nodes=ALL Default=YES State=UP
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="session")
def slurm():
    if os.geteuid():
        missing("starting Slurm needs root")
    with ExitStack() as stack:
        # pytest's own folders are too deep for a socket's name, and too private for munge.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm-")))
        folder.chmod(0o755)
        host, ports = socket.gethostname().partition(".")[0], (free_port(), free_port())
        (folder / "slurm.conf").write_text(
            CONFIGURATION.format(host=host, folder=folder, ports=ports)
        )
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))

        def start(*command):
            daemon = subprocess.Popen(command, stderr=subprocess.DEVNULL)
            stack.enter_context(daemon)
            stack.callback(daemon.terminate)

        files = (f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "log", "seed"))
        start("munged", "--foreground", f"--socket={folder}/munge.sock", *files)
        wait_for((folder / "munge.sock").exists)
        start("slurmctld", "-D")
        start("slurmd", "-D")
        wait_for(lambda: "idle" in subprocess.getoutput("sinfo --noheader --format=%T").split())
        yield
        subprocess.run(["scancel", "--partition=debug"], check=True)
        time.sleep(1)


@pytest.fixture(scope="session")
def bids(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bids")
    simulate_cohort(folder, CohortSettings(participants=4, voxel_size=10))
    return folder


@pytest.fixture(scope="session")
def expected(bids, tmp_path_factory):
    out = tmp_path_factory.mktemp("single")
    assert main([str(bids), str(out), "group", *QUICK, "--nprocs", "1", "--device", "cpu"]) == 0
    return results_in(out)
