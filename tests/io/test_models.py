import json
import pickle
from dataclasses import asdict, replace

import pytest
import safetensors.torch
import torch

from bids_odfglow.errors import InputError
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.presets import Schedule
from bids_odfglow.io.formats.models import PRETRAINED, ModelCard, load_model, save_model
from tests.flow.models import SMALL, SMALL_PAPER, shaken

CARD = ModelCard(
    architecture=SMALL, schedule=Schedule(), target="CSA", scans=("abc",), traits=(), history=()
)


@pytest.mark.parametrize("architecture", [SMALL, SMALL_PAPER], ids=["default", "paper"])
def test_a_model_comes_back_whole(tmp_path, architecture):
    model, card = shaken(OdfGlow(architecture)), replace(CARD, architecture=architecture)
    loaded, loaded_card = load_model(save_model(tmp_path / "m.safetensors", model, card))
    assert loaded_card == card
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_the_shipped_model_is_small_and_has_seen_no_real_scan():
    assert PRETRAINED.stat().st_size < 5e6
    assert load_model(PRETRAINED)[1].scans == ()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


def test_a_pickle_is_refused_and_not_run(tmp_path):
    (path := tmp_path / "m.safetensors").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    with pytest.raises(InputError, match="not a whole bids-odfglow model"):
        load_model(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "upgrade"),
        ({"architecture": {"bridge_width": 10**6}}, "do not fit"),
        ({"architecture": {"tensor_chart": "other"}}, "not a whole"),
    ],
)
def test_a_card_that_does_not_fit_is_named(tmp_path, change, message):
    card = json.dumps({"format_version": 1, **asdict(CARD), **change})
    safetensors.torch.save_file(OdfGlow(SMALL).state_dict(), tmp_path / "m", {"bids-odfglow": card})
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "m")
