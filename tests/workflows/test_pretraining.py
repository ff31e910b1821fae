from dataclasses import replace

import torch

from bids_odfglow.flow.presets import DEFAULT_ARCHITECTURE, Schedule
from bids_odfglow.io.formats.models import load_model, save_model
from workflows.pretraining.pretrain import pretrain


def test_the_recipe_trains_a_model_that_loads(tmp_path, device):
    architecture = replace(DEFAULT_ARCHITECTURE, bridge_blocks=1, bridge_width=32)
    schedule = Schedule(steps=20, patches=1, patch_size=10, pool=3)
    sizes = {"scans": 6, "brains": 2, "size": 12, "held_out": 1}
    model, card = pretrain(architecture, schedule, torch.device(device), **sizes)
    assert card.history[-1].validation_loss < card.history[0].validation_loss
    assert load_model(save_model(tmp_path / "model.safetensors", model, card))[1] == card
