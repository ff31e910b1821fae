"""The GPU rows run where no card is at hand, so that they work for whoever has one."""

import subprocess
import sys
from pathlib import Path

import torch

from benchmarks import gpu
from bids_odfglow.flow.presets import Schedule
from tests.gpu_stand_in import pretended_gpu


def test_the_gpu_rows_run_and_agree_with_the_cpu(monkeypatch):
    small = {"HCP_SHAPE": (20, 20, 20), "TRAINING_SHAPE": (12, 12, 12), "VOXELS": 300}
    for name, value in (
        small | {"BATCH": Schedule(patches=2, patch_size=6), "TRAINING_STEPS": 2}
    ).items():
        monkeypatch.setattr(gpu, name, value)
    for name in ("synchronize", "reset_peak_memory_stats", "max_memory_allocated"):
        monkeypatch.setattr(torch.cuda, name, lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a pretended GPU")
    with pretended_gpu():
        rows = list(gpu.rows())
    assert [row.agrees for row in rows] == [True] * 4


def test_the_gpu_rows_need_only_torch_numpy_and_scipy():
    listing = "import sys, torch, numpy, scipy.ndimage, scipy.spatial{}; print(*sys.modules)"
    base, loaded = (
        subprocess.check_output(
            [sys.executable, "-c", listing.format(more)], cwd=Path(__file__).parents[1], text=True
        )
        for more in ("", ", benchmarks.__main__, benchmarks.gpu")
    )
    added = {name.partition(".")[0] for name in set(loaded.split()) - set(base.split())}
    assert added - sys.stdlib_module_names <= {
        "benchmarks",
        "bids_odfglow",
        "torch",
        "numpy",
        "scipy",
    }
