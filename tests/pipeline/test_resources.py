import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from bids_odfglow.errors import InputError, SettingsError
from bids_odfglow.pipeline.engine import resources
from bids_odfglow.pipeline.engine.plugins import Plugin, read_plugin
from bids_odfglow.pipeline.engine.resources import Resources
from bids_odfglow.settings import Settings

SETTINGS = Settings(bids_dir=Path(), output_dir=Path(), level="group")
GIB = 2**30
VERSION_1 = {
    "membership": "5:memory:/slurm/job/step\n3:cpu,cpuacct:/slurm/job\n0::/",
    "memory/slurm/job/step/memory.limit_in_bytes": 2**63 - 4096,
    "memory/slurm/job/memory.limit_in_bytes": GIB,
    "cpu,cpuacct/slurm/job/cpu.cfs_quota_us": 250_000,
    "cpu,cpuacct/slurm/job/cpu.cfs_period_us": 100_000,
    "cpu,cpuacct/cpu.cfs_quota_us": -1,
    "cpu,cpuacct/cpu.cfs_period_us": 100_000,
}
VERSION_2 = {
    "membership": "0::/job/step",
    "job/step/memory.max": "max",
    "job/step/cpu.max": "max 100000",
    "job/memory.max": GIB,
    "job/cpu.max": "300000 100000",
}


@pytest.fixture(autouse=True)
def large_host(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(resources, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2])
def test_a_control_group_limits_the_job(tmp_path, files):
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert Resources.of(SETTINGS) == Resources(3, 3, 1.0, "cpu")


@pytest.mark.parametrize(("name", "megabytes"), [("MEM_PER_NODE", "1024"), ("MEM_PER_CPU", "256")])
def test_slurms_grant_limits_the_job(monkeypatch, name, megabytes):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "4")
    monkeypatch.setenv(f"SLURM_{name}", megabytes)
    assert Resources.of(replace(SETTINGS, omp_nthreads=8)) == Resources(4, 4, 1.0, "cpu", True)


def test_cuda_needs_a_gpu_here_unless_the_steps_run_elsewhere(tmp_path):
    with pytest.raises(SettingsError, match="torch finds no GPU"):
        Resources.of(replace(SETTINGS, device="cuda"))
    (plugin := tmp_path / "plugin.yml").write_text("plugin: slurm")
    assert Resources.of(replace(SETTINGS, device="cuda", use_plugin=plugin)).device == "cuda"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_plugin_file_made_for_fmriprep_sets_the_limits(tmp_path, encoding):
    text = "plugin: LegacyMultiProc\r\nplugin_args: {maxtasksperchild: 1, memory_gb: 5, n_procs: 2}"
    (plugin := tmp_path / "plugin.yml").write_text(text, encoding)
    assert Resources.of(replace(SETTINGS, use_plugin=plugin)) == Resources(2, 2, 5, "cpu")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("plugin: [", "not YAML"),
        ('plugin: SLURM\nplugin_args: {sbatch_args: -J "a}', "No closing quotation"),
        ("", "names no Nipype plugin"),
        ("plugin: SLURMGraph", "use one that waits for its jobs: .*SGE, SLURM"),
        ("plugin: SLURM\nplugin_args:\nmax_jobs: 2", "belongs, indented, under"),
        ("plugin: SLURM\nplugin_args: {max_jobs: 0}", "max_jobs: Input should be greater than 0"),
        ("plugin: SLURM\nplugin_args: -p short", "plugin_args: Input should be a dict"),
    ],
)
def test_a_wrong_plugin_file_names_the_cause(tmp_path, text, cause):
    (plugin := tmp_path / "plugin.yml").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_plugin(plugin)


def test_a_work_folder_that_would_break_a_batch_script_is_refused():
    with pytest.raises(InputError, match="cannot hold a '"):
        Plugin("SLURM").check(Path("/Ann's study"))
