"""The angular layers, against closed forms and the convolution that they precompute."""

import math

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from bids_odfglow.geometry.angular import (
    PRECOMPUTED_PATHS,
    PRECOMPUTED_STEPS,
    DirectionalConvolution,
    StochasticConvolution,
    bessel_kernels,
)
from bids_odfglow.geometry.frames import Frames
from bids_odfglow.geometry.harmonics import (
    degrees_and_phases,
    harmonics,
    rotate_harmonics,
    spiral_directions,
)
from bids_odfglow.geometry.horizontal import convolve, straight_paths
from bids_odfglow.geometry.sphere import Sphere
from tests.geometry.oracles import bessel_response

LAYERS = [DirectionalConvolution, StochasticConvolution]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_the_directional_layer_is_the_convolution_at_every_direction():
    layer, odfs = DirectionalConvolution(2, 3).double(), torch.randn(2, 45).double()

    def kernel(v):
        taper = (1 - v.square().sum(1)).clamp_min(0).square()
        return torch.einsum("pa,oia,p->poi", bessel_kernels(v, 3), layer.kernel, taper)

    directions = spiral_directions(7)
    direct = convolve(kernel, lambda u: harmonics(u.points, 8) @ odfs.T, straight_paths(2, 1, 48))
    expected = direct(Frames.at(Sphere(2), directions))
    assert_close(harmonics(directions, 8) @ layer(odfs).T, expected, atol=2e-3, rtol=0)


def test_the_stochastic_layers_density_is_the_exact_one():
    time, degrees = 0.1, degrees_and_phases(8)[0].tolist()
    exact = np.array([[bessel_response(f, n, time) for n in degrees] for f in (0, 4, 8)])
    # Each path's term lies within 1 of zero; the step's bias is that of the highest degree.
    tolerance = 2 / math.sqrt(PRECOMPUTED_PATHS) + 72 * time**2 / PRECOMPUTED_STEPS / 12
    assert np.abs(StochasticConvolution(1, 1, time=time).density.numpy() - exact).max() < tolerance


@pytest.mark.parametrize("kind", LAYERS)
def test_layers_commute_with_rotations(kind, device):
    layer, odfs = kind(2, 3).to(device), torch.randn(5, 4, 2, 45, device=device)
    turn = torch.from_numpy(Rotation.from_rotvec([0.4, -1.1, 0.7]).as_matrix()).to(device)
    expected = rotate_harmonics(layer(odfs), turn)
    assert_close(layer(rotate_harmonics(odfs, turn)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", LAYERS)
def test_a_layer_learns_anothers_kernel(kind):
    teacher, student, odfs = kind(2, 2), kind(2, 2), torch.randn(32, 2, 45)
    target = teacher(odfs).detach()
    optimizer = torch.optim.LBFGS(student.parameters(), max_iter=100)

    def loss():
        optimizer.zero_grad()
        value = (student(odfs) - target).square().mean()
        value.backward()
        return value

    optimizer.step(loss)
    assert_close(student.weight, teacher.weight, atol=0.02, rtol=0)


def test_saved_weights_bring_their_density():
    saved, loaded = StochasticConvolution(1, 1, time=0.2), StochasticConvolution(1, 1)
    loaded.load_state_dict(saved.state_dict())
    odfs = torch.randn(1, 45)
    assert_close(loaded(odfs), saved(odfs))
    assert not torch.equal(StochasticConvolution(1, 1).density, saved.density)
