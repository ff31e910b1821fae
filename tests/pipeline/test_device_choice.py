"""Choosing a device, with stand-ins for the trial that fail as torch does."""

import pytest
import torch

from bids_odfglow.errors import SettingsError
from bids_odfglow.pipeline.engine import devices

OLD_CARD = "CUDA error: no kernel image is available for execution on the device\nSearch for it"
OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 12040). Please update"


@pytest.fixture
def card(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    devices._fault.cache_clear()
    yield lambda trial: monkeypatch.setattr(devices, "_TRIAL", trial)
    devices._fault.cache_clear()


@pytest.mark.parametrize(
    ("trial", "advice"),
    [
        (f"raise RuntimeError({OLD_CARD!r})", "no kernel image.*V100.*CUDA 12.6"),
        (f"raise RuntimeError({OLD_DRIVER!r})", "found version 12040.*driver 580"),
        ("import os; os.abort()", "exit status -6"),
    ],
)
def test_a_card_that_runs_no_kernel_is_refused_or_passed_over(card, caplog, trial, advice):
    card(trial)
    with pytest.raises(SettingsError, match=advice) as refusal:
        devices.choose_device("cuda")
    assert devices.choose_device("auto") == "cpu"
    assert "Using the CPU" in caplog.text
    assert caplog.text.partition("because ")[2].strip() in str(refusal.value)


def test_a_card_that_passes_is_used_unless_the_cpu_is_asked_for(card):
    card("pass")
    assert [devices.choose_device(x) for x in ("auto", "cuda", "cpu")] == ["cuda", "cuda", "cpu"]


@pytest.mark.gpu
def test_a_real_card_passes():
    assert devices.choose_device("cuda") == "cuda"
