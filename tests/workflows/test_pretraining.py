import torch

from bids_odfglow.flow.presets import Architecture, Schedule
from bids_odfglow.io.formats.models import load_model, save_model
from workflows.pretraining.pretrain import pretrain, simulated_scan


def test_the_recipe_trains_a_model_that_loads(tmp_path):
    first, second = (simulated_scan(seed, 12, torch.device("cpu")) for seed in (0, 1))
    schedule = Schedule(steps=20, patches=1, patch_size=10, learning_rate=3e-3)
    model, card = pretrain(Architecture(bridge_blocks=1), schedule, [first], [second])
    assert card.history[-1].validation_loss < card.history[0].validation_loss
    assert load_model(save_model(tmp_path / "model.safetensors", model, card))[1] == card
