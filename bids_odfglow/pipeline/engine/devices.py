"""Whether a GPU can really be used. torch counts cards that its build cannot drive."""

import logging
import shutil
import subprocess
import sys
from functools import cache

import torch

from bids_odfglow.errors import SettingsError
from bids_odfglow.settings import Device

_TRIAL = """
import torch
torch.cuda.init()
for card in range(torch.cuda.device_count()):
    assert torch.ones(8, device=f"cuda:{card}").sum().item() == 8
"""
_TRIAL_SECONDS = 120
_NO_CARD = "torch finds no GPU; ask the scheduler for one, or pass --nv to Singularity"
_REMEDIES = {
    "no kernel image": "this torch has no code for the card; a V100 or P100 needs CUDA 12.6's",
    "too old": "CUDA 13 needs NVIDIA's driver 580; update it, or use torch for CUDA 12.6",
    "No CUDA GPUs": "ask the scheduler for a GPU",
    "busy or unavailable": "another process has the card to itself",
    "out of memory": "other processes have filled the card",
}

_log = logging.getLogger(__name__)


def choose_device(device: Device) -> str:
    """`auto` takes the CPU for a card that does not work, and says why."""
    if device == "cpu":
        return "cpu"
    # With too old a driver torch counts no cards, but the driver's own program is there.
    may_have_one = torch.cuda.device_count() or (torch.version.cuda and shutil.which("nvidia-smi"))
    if (fault := _fault() if may_have_one else _NO_CARD) is None:
        return "cuda"
    if device == "cuda":
        raise SettingsError(f"--device cuda: {fault}. Or use --device cpu")
    if may_have_one:
        _log.warning("Using the CPU, because %s.", fault)
    return "cpu"


@cache
def _fault() -> str | None:
    """Run a kernel on each card, in a process that ends, since a process never lets go of one."""
    command = [sys.executable, "-c", _TRIAL]
    try:
        trial = subprocess.run(command, capture_output=True, text=True, timeout=_TRIAL_SECONDS)
    except subprocess.TimeoutExpired:
        return f"the GPU did not answer in {_TRIAL_SECONDS} s"
    if trial.returncode == 0:
        return None
    errors = [line for line in trial.stderr.splitlines() if "Error: " in line]
    cause = errors[-1].partition("Error: ")[2] if errors else f"exit status {trial.returncode}"
    remedy = next((f"; {text}" for sign, text in _REMEDIES.items() if sign in cause), "")
    return f"the GPU cannot be used ({cause.partition('. ')[0]}){remedy}"
