import json
import pickle
from dataclasses import asdict, replace

import pytest
import safetensors.torch
import torch

from bids_odfglow.diffusion.novelty import Traits
from bids_odfglow.errors import InputError
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.presets import Architecture, Schedule
from bids_odfglow.io.formats.models import PRETRAINED, ModelCard, load_model, save_model
from tests.flow.models import SMALL, SMALL_PAPER, shaken

CARD = ModelCard(
    architecture=SMALL,
    schedule=Schedule(),
    odf_kinds=("csa",),
    target="CSA",
    scans=("abc",),
    traits=(Traits(7e-4, 0.3, -2.0),),
    history=(),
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
        ({"architecture": {"bridge_width": 1000}}, "do not fit"),
        ({"architecture": {"bridge_width": 10**6}}, "limits are 1 to 1024"),
        ({"architecture": {"bridge_blocks": 10**9}}, "limits are 0 to 32"),
        ({"architecture": {"levels": 60}}, "limits are 0 to 4"),
        ({"architecture": {"resize": 5000}}, "limits are 2 to 128"),
        ({"target": "something else"}, "not a whole"),
        ({"format_version": 2}, "not a whole"),
        ({"architecture": {"tensor_chart": "other"}}, "not a whole"),
    ],
)
def test_a_card_that_does_not_fit_is_named(tmp_path, change, message):
    card = json.dumps({"format_version": 1, **asdict(CARD), **change})
    safetensors.torch.save_file(OdfGlow(SMALL).state_dict(), tmp_path / "m", {"bids-odfglow": card})
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "m")


def blank(path, start):
    with path.open("r+b") as file:
        file.seek(start)
        file.write(bytes(2**16))


@pytest.mark.parametrize("place", [0.1, 0.5, 0.9])
def test_a_blanked_stretch_is_refused_in_either_format(tmp_path, place):
    model, card = shaken(OdfGlow(Architecture())), replace(CARD, architecture=Architecture())
    old = json.dumps({"format_version": 1, **asdict(card)})
    safetensors.torch.save_file(model.state_dict(), tmp_path / "1", {"bids-odfglow": old})
    for path in (tmp_path / "1", save_model(tmp_path / "2", model, card)):
        assert load_model(path)[1] == card
        blank(path, int(place * path.stat().st_size))
        with pytest.raises(InputError, match="is damaged"):
            load_model(path)


def test_one_changed_bit_is_refused(tmp_path):
    content = bytearray(save_model(tmp_path / "m", OdfGlow(SMALL), CARD).read_bytes())
    content[-400] ^= 1
    (tmp_path / "m").write_bytes(content)
    with pytest.raises(InputError, match="is damaged"):
        load_model(tmp_path / "m")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "m").open("wb") as file:
        file.truncate(2**31 + 1)
    with pytest.raises(InputError, match="larger than the 2 GiB"):
        load_model(tmp_path / "m")
