import numpy as np
import pytest
import torch
from dipy.core.sphere import Sphere
from dipy.reconst.shm import real_sh_tournier
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from bids_odfglow.geometry.harmonics import harmonics, rotate_harmonics, spiral_directions


@pytest.mark.parametrize("order", [0, 2, 8, 16])
def test_the_basis_is_dipys_mrtrix3_basis(order):
    directions = spiral_directions(50) * torch.tensor([1, 1, -1])
    sphere = Sphere(xyz=directions.numpy())
    expected = real_sh_tournier(order, sphere.theta, sphere.phi, legacy=False)[0]
    np.testing.assert_allclose(harmonics(directions, order), expected, atol=1e-10)


def test_rotation_moves_a_peak_with_it(device):
    locked = Rotation.from_euler("ZYZ", [[0, 0, 0], [1, 0, 0], [1, np.pi, 0.3], [2, 1e-9, 1]])
    proper = np.concatenate([Rotation.random(8, rng=0).as_matrix(), locked.as_matrix()])
    rotations = torch.from_numpy(np.concatenate([proper, proper * [1, -1, 1]])).to(device)
    peaks = spiral_directions(len(rotations)).to(device)
    expected = harmonics((rotations @ peaks[..., None])[..., 0], 8)
    assert_close(rotate_harmonics(harmonics(peaks, 8), rotations), expected)
    assert_close(rotate_harmonics(harmonics(peaks, 8), rotations[-5])[-5], expected[-5])
