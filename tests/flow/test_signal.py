"""The model that sees the signal, and predicts fibres."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from nibabel.orientations import apply_orientation, inv_ornt_aff
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from bids_odfglow.diffusion.noise import with_noise
from bids_odfglow.diffusion.odf import fit_csa
from bids_odfglow.diffusion.response import estimate_responses
from bids_odfglow.flow.examples import draw_batch
from bids_odfglow.flow.generation import generate
from bids_odfglow.flow.grids import Sites
from bids_odfglow.flow.inputs import ModelInput
from bids_odfglow.flow.networks import Context
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.presets import Schedule
from bids_odfglow.flow.training import Trainer
from bids_odfglow.geometry.harmonics import rotate_harmonics
from bids_odfglow.geometry.symmetries import Symmetry
from bids_odfglow.simulate.anatomy import CROSSING, participant_anatomy
from bids_odfglow.simulate.protocols import protocol_table
from bids_odfglow.simulate.signal import clean_signal
from bids_odfglow.simulate.tissue import centred_grid, draw_tissue
from tests.flow.models import SMALL, shaken

WITH_SIGNAL = replace(SMALL, signal=True, fibres=True)
TABLE = protocol_table("2x0,10x1000,8x2000")
SHAPE, AFFINE = centred_grid(4.0, (9, 11, 10), CROSSING)
CLOSE = {"atol": 5e-4, "rtol": 1e-3}


@cache
def scan():
    """Its signal, its mask, white matter's response, and its true fibres."""
    tissue = draw_tissue(participant_anatomy(0), SHAPE, AFFINE)
    mask = tissue.brain.clone()
    mask[:3, :4] = False
    clean = tissue.image(clean_signal(tissue, TABLE))[mask]
    signal = with_noise(clean, 30, torch.Generator().manual_seed(0))
    fibres = tissue.image(tissue.fibres[:, :45])[mask]
    return signal, mask, estimate_responses(signal, TABLE).white, fibres


def given(signal=None, table=TABLE, mask=None, affine=AFFINE):
    own, brain, white, _ = scan()
    signal, mask = own if signal is None else signal, brain if mask is None else mask
    return ModelInput.of_signal(signal, table, mask, affine, white=white)


@cache
def model():
    return shaken(OdfGlow(WITH_SIGNAL), 0.03)


def images(made):
    return made.odfs, made.fibres.fods


def test_the_signal_matters_beyond_its_tensors():
    whole, blind = (generate(model(), x).odfs for x in (given(), replace(given(), signal=None)))
    assert (whole - blind).abs().max() > 20 * CLOSE["atol"]


def test_tiled_output_equals_untiled():
    assert_close(*(images(generate(model(), given(), tile)) for tile in (99, 4)), **CLOSE)


def test_the_order_of_volumes_and_the_scanners_gain_change_nothing():
    signal, mask, *_ = scan()
    order = np.random.default_rng(0).permutation(len(TABLE))
    first = ModelInput.of_signal(signal, TABLE, mask, AFFINE)
    second = ModelInput.of_signal(1024 * signal[:, order], TABLE[order], mask, AFFINE)
    assert_close(images(generate(model(), second)), images(generate(model(), first)), **CLOSE)


def test_storage_order_changes_nothing():
    signal, mask, *_ = scan()
    storage, numbers = [[2, 1], [0, -1], [1, -1]], np.full(mask.shape, -1)
    numbers[mask] = range(len(signal))
    stored = torch.from_numpy(apply_orientation(numbers, storage).copy())
    affine, order = AFFINE @ inv_ornt_aff(storage, mask.shape), stored[stored >= 0]
    made = generate(model(), given(signal[order], TABLE, stored >= 0, affine))
    assert_close(images(made), tuple(x[order] for x in images(generate(model(), given()))), **CLOSE)


def test_tilting_head_and_slab_together_tilts_odfs_fibres_and_peaks():
    tilt = np.eye(4)
    tilt[:3, :3] = Rotation.from_rotvec([0.4, 0.2, -0.1]).as_matrix()
    rotation = torch.from_numpy(tilt[:3, :3]).float()
    straight = generate(model(), given())
    tilted = generate(model(), given(table=TABLE.rotated(tilt[:3, :3]), affine=tilt @ AFFINE))
    expected = tuple(rotate_harmonics(x, rotation) for x in images(straight))
    assert_close(images(tilted), expected, **CLOSE)
    strays = (tilted.fibres.peaks - straight.fibres.peaks @ rotation.T).norm(dim=-1)
    assert (strays < 1e-3).float().mean() > 0.99


def test_augmentation_gives_what_a_scan_of_the_mirrored_head_would():
    signal, mask, *_ = scan()
    symmetry = Symmetry((1, 2, 0), (0,))
    numbers = torch.full(mask.shape, -1).masked_scatter(mask, torch.arange(len(signal)))
    moved = symmetry.values(numbers)
    order = moved[moved >= 0]
    other = given(signal[order], TABLE.rotated(symmetry.matrix.numpy()), moved >= 0)
    turned, expected = model().turn_context(given().context(), symmetry), other.context()
    assert_close((turned.values[order], turned.gram), (expected.values, expected.gram), **CLOSE)


@pytest.mark.parametrize("fault", [0.0, -5.0, 1e9, torch.nan, torch.inf])
def test_a_ruined_voxel_or_volume_leaves_everything_finite(fault):
    signal = scan()[0].clone()
    signal[40], signal[:, 5] = fault, fault
    made = generate(model(), given(signal))
    for values in (*images(made), made.radius, *vars(made.fibres.confidence).values()):
        assert values.isfinite().all()


def example():
    signal, _, _, fibres = scan()
    return model().example(given(), fit_csa(signal, TABLE), fibres)


def test_each_patch_of_a_batch_is_given_its_own_directions():
    schedule, random = Schedule(patches=3, patch_size=6), np.random.default_rng(0)
    batch = draw_batch(model(), [example()], schedule, random, augment=True)
    together = model().given(batch.source, batch.sites, batch.context).mode()
    last = slice(-int(batch.sites.mask[-1].sum()), None)
    context = Context(batch.context.values[last], batch.context.gram[-1:])
    alone = model().given(batch.source[last], Sites(batch.sites.mask[-1:]), context).mode()
    assert not torch.allclose(*batch.context.gram[::2])
    assert_close(together[last], alone, atol=1e-5, rtol=1e-4)


def test_fibres_are_learned_with_their_density(device):
    learner = OdfGlow(WITH_SIGNAL).to(device)
    schedule = Schedule(steps=80, patches=1, patch_size=9, learning_rate=2e-2, augmented=0)
    trainer = Trainer(learner, [example()], [example()], schedule)
    trainer.standardize()
    truth = scan()[3]
    before = (generate(learner, given()).fibres.fods.cpu() - truth).norm(dim=-1).mean()
    trainer.run()
    after = (generate(learner, given()).fibres.fods.cpu() - truth).norm(dim=-1).mean()
    assert after < 0.5 * before
