from dataclasses import replace

import numpy as np
import pytest
import torch
from nibabel.orientations import apply_orientation, inv_ornt_aff
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from bids_odfglow.flow.generation import calibrate, generate, sample
from bids_odfglow.flow.inputs import ModelInput, TrainingScan
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.tiling import in_tiles
from bids_odfglow.geometry import odf
from bids_odfglow.geometry.harmonics import rotate_harmonics
from bids_odfglow.geometry.matrices import congruence
from tests.flow.models import SMALL, SMALL_PAPER, random_brain, shaken

AFFINE = np.diag([2.0, 2.0, 2.5, 1.0])
CLOSE = {"atol": 2e-4, "rtol": 1e-3}


@pytest.mark.parametrize(
    ("architecture", "shape"),
    [
        (SMALL, (9, 12, 10)),
        (replace(SMALL, coupling_kernel=3), (21, 4, 3)),
        (replace(SMALL_PAPER, resize=None, odf_sphere="harmonics", bridge_blocks=1), (99, 4, 3)),
    ],
    ids=["voxelwise", "convolutional", "squeezed"],
)
def test_tiled_output_equals_untiled(architecture, shape):
    model, (tensors, mask) = shaken(OdfGlow(architecture), 0.02), random_brain(shape)
    whole, tiled = (
        generate(model, ModelInput(tensors, mask, AFFINE), tile)
        for tile in (999, shape[0] // 4 + 2)
    )
    assert_close(vars(tiled), vars(whole), atol=2e-5, rtol=1e-4)


def test_tiles_shrink_until_they_fit_in_memory():
    tensors, mask = random_brain((30, 30, 30))

    def cramped(rows, sites, wanted):
        if len(rows) > 5000:
            raise torch.OutOfMemoryError
        return 2 * tensors[rows[wanted]]

    assert torch.equal(in_tiles(cramped, mask, SMALL), 2 * tensors)


def test_an_untrained_model_gives_the_tensors_own_odf(device):
    tensors, mask = random_brain()
    made = generate(OdfGlow(SMALL).to(device), ModelInput(tensors, mask, AFFINE)).odfs.cpu()
    distance = odf.amplitude_distance(
        odf.amplitudes_of_odf(made), odf.amplitudes_of_tensor(tensors)
    )
    assert distance.median() < 0.005


@pytest.mark.parametrize("architecture", [SMALL, SMALL_PAPER], ids=["default", "paper"])
@pytest.mark.parametrize("storage", [[[0, -1], [1, 1], [2, 1]], [[2, 1], [0, -1], [1, -1]]])
def test_storage_order_changes_nothing(architecture, storage):
    model, (tensors, mask) = shaken(OdfGlow(architecture), 0.02), random_brain()
    numbers = np.full(mask.shape, -1)
    numbers[mask] = range(len(tensors))
    stored = torch.from_numpy(apply_orientation(numbers, storage).copy())
    affine, order = AFFINE @ inv_ornt_aff(storage, mask.shape), stored[stored >= 0]
    expected = generate(model, ModelInput(tensors, mask, AFFINE)).odfs[order]
    assert_close(
        generate(model, ModelInput(tensors[order], stored >= 0, affine)).odfs, expected, **CLOSE
    )


def test_tilting_head_and_slab_together_tilts_the_odfs():
    model, (tensors, mask) = shaken(OdfGlow(SMALL), 0.02), random_brain()
    tilt = np.eye(4)
    tilt[:3, :3] = Rotation.from_rotvec([0.4, 0.2, -0.1]).as_matrix()
    rotation = torch.from_numpy(tilt[:3, :3]).float()
    expected = rotate_harmonics(generate(model, ModelInput(tensors, mask, AFFINE)).odfs, rotation)
    tilted = generate(model, ModelInput(congruence(rotation, tensors), mask, tilt @ AFFINE)).odfs
    assert_close(tilted, expected, **CLOSE)


@pytest.mark.parametrize("architecture", [SMALL, SMALL_PAPER], ids=["default", "paper"])
def test_any_latent_decodes_to_a_density(architecture):
    model, (tensors, mask) = shaken(OdfGlow(architecture), 0.02), random_brain()
    tensors[:3] = torch.tensor([0.0, -1.0, 1e3])[:, None]
    wild = sample(model, ModelInput(tensors, mask, AFFINE), 1e3, torch.Generator().manual_seed(0))
    assert wild.isfinite().all()
    assert_close(odf.sample(wild).mean(-1) * 4 * torch.pi, torch.ones(len(wild)), atol=0.06, rtol=0)
    assert_close(wild[:, 0], torch.full((len(wild),), (4 * torch.pi) ** -0.5))


def test_the_calibrated_radius_covers_nine_tenths_of_new_draws():
    model, (tensors, mask) = shaken(OdfGlow(SMALL), 0.02), random_brain((16, 16, 16))
    model.target.layers.layers[0].log_s.data += 4
    random = torch.Generator().manual_seed(0)
    first, second = (
        sample(model, ModelInput(tensors, mask, AFFINE), 1.5, random) for _ in range(2)
    )
    everything = torch.ones(len(tensors), dtype=torch.bool)
    scan = TrainingScan(ModelInput(tensors, mask, AFFINE), first, None, everything)
    calibrate(model, [(generate(model, scan.short), scan, everything)])
    made = generate(model, ModelInput(tensors, mask, AFFINE))
    covered = odf.odf_distance(made.odfs, second) < made.radius
    assert covered.float().mean().item() == pytest.approx(0.9, abs=0.025)
    assert_close(sample(model, ModelInput(tensors, mask, AFFINE), 0, random), made.odfs, **CLOSE)


@pytest.mark.gpu
def test_cuda_agrees_with_the_cpu():
    model, (tensors, mask) = shaken(OdfGlow(SMALL), 0.02), random_brain()
    model.target.layers.layers[0].log_s.data += 3
    on_cpu = generate(model, ModelInput(tensors, mask, AFFINE))
    on_gpu = generate(model.cuda(), ModelInput(tensors, mask, AFFINE))
    assert odf.odf_distance(on_gpu.odfs.cpu(), on_cpu.odfs).max() < 2e-3
