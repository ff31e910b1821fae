import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from bids_odfglow.flow.examples import Example, draw_batch, validation_slab
from bids_odfglow.flow.inputs import ModelInput
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.presets import PAPER_SCHEDULE, Schedule
from bids_odfglow.flow.training import Trainer
from bids_odfglow.geometry import odf
from bids_odfglow.geometry.matrices import pack, unpack
from tests.flow.models import SMALL, SMALL_PAPER, random_brain

QUICK = Schedule(steps=12, patches=2, patch_size=8, learning_rate=1e-2, pool=2)


def example(model, seed):
    """The ODF is that of the squared tensor: sharper than the anchor, and learnable."""
    tensors, mask = random_brain(seed=seed)
    squared = pack(unpack(tensors) @ unpack(tensors))
    odfs = odf.odf_of_amplitudes(odf.amplitudes_of_tensor(squared))
    return model.example(ModelInput(tensors, mask, np.eye(4)), odfs)


def trainer(device, architecture=SMALL, schedule=QUICK):
    model = OdfGlow(architecture).to(device)
    training = [example(model, seed) for seed in range(3)]
    made = Trainer(model, training, [example(model, 9)], schedule)
    made.standardize()
    return made


def test_training_brings_held_out_odfs_closer(device):
    learner = trainer(device, schedule=replace(QUICK, steps=60))
    learner.run()
    assert learner.history[-1].validation_distance < 0.6 * learner.history[0].validation_distance


def test_the_paper_preset_learns_by_likelihood_alone(device):
    learner = trainer(device, SMALL_PAPER, replace(PAPER_SCHEDULE, steps=10, patch_size=8))
    learner.run()
    assert learner.history[-1].validation_loss < learner.history[0].validation_loss - 0.02


def test_a_resumed_run_ends_with_the_same_weights_and_another_seed_does_not(device):
    straight, checkpoints = trainer(device), []
    straight.run(after_step=lambda: checkpoints.append(copy.deepcopy(straight.state_dict())))
    resumed, reseeded = trainer(device), trainer(device, schedule=replace(QUICK, seed=1))
    resumed.load_state_dict(checkpoints[6])
    resumed.run()
    reseeded.run()
    assert resumed.history == straight.history
    assert_close(resumed.model.state_dict(), straight.model.state_dict(), rtol=0, atol=0)
    assert not torch.equal(reseeded.model.bridge.head.weight, straight.model.bridge.head.weight)


def test_symmetries_turn_grid_tensors_and_odfs_together():
    """Fibres that radiate from the centre look the same under all 48."""
    offsets = torch.cartesian_prod(*[torch.arange(4.0) - 1.5] * 3)
    tensors = pack(torch.eye(3) + offsets[:, :, None] * offsets[:, None, :] / 4)
    odfs = odf.odf_of_amplitudes(odf.amplitudes_of_tensor(tensors))
    radial, model = Example(tensors, odfs, torch.ones(4, 4, 4, dtype=torch.bool)), OdfGlow(SMALL)
    schedule = Schedule(patches=100, patch_size=4)
    batch = draw_batch(model, [radial], schedule, np.random.default_rng(0), augment=True)
    assert len(radial.symmetries) == 48
    assert len(replace(radial, spacing=(2, 2, 4)).symmetries) == 16
    assert_close(batch.source, tensors.repeat(100, 1))
    assert_close(batch.target, model.present(tensors, odfs)[1].repeat(100, 1), atol=1e-3, rtol=0)


def test_the_validation_slab_holds_about_a_tenth():
    mask = random_brain((20, 60, 20))[1]
    assert (validation_slab(mask, 0).sum() / mask.sum()).item() == pytest.approx(0.11, abs=0.03)
