"""Bridges to a point, against known heat kernels."""

import math

import pytest
import torch
from scipy.integrate import quad
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from bids_odfglow.geometry.flat import Euclidean, PositiveReals
from bids_odfglow.geometry.heat import guided_bridges, log_heat_kernel, volume_growth
from bids_odfglow.geometry.product import Product
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere
from tests.geometry.oracles import assert_estimates, seeded, sphere_heat_kernel

STEPS = 32


def step_bias(scalar_curvature, time):
    """The log weight is about S T / 12, and errs by less than one step's share of that."""
    return abs(scalar_curvature) * time / 12 / STEPS


def estimator(manifold, x, y, time, samples=512):
    return lambda generator: log_heat_kernel(
        manifold, x, y, time, samples=samples, steps=STEPS, generator=generator
    ).exp()


def test_bridges_reproduce_the_heat_kernel_of_the_two_sphere():
    points = torch.eye(3, dtype=torch.float64)[:2]
    truth = torch.tensor([0.188625, 0.069685], dtype=torch.float64)
    assert_close(sphere_heat_kernel(2, points[:, 0], 1.0), truth, atol=1e-6, rtol=0)
    estimate = estimator(Sphere(2), points[0], points, 1.0, 2048)
    assert_estimates(estimate, truth, truth * step_bias(2, 1.0), within=0.015 * truth)


def test_bridges_reproduce_the_heat_kernel_of_the_sphere_of_odfs():
    sphere, time = Sphere(44), 0.01
    x, y = sphere.unchart(torch.tensor([[0.0], [0.06]]).double().expand(2, 44))
    truth = sphere_heat_kernel(44, x @ y, time)
    bias = truth * step_bias(44 * 43, time)
    assert_estimates(estimator(sphere, x, y, time, 128), truth, bias, within=0.1 * truth)


def test_bridges_reproduce_mckeans_heat_kernel_on_spd_matrices():
    """SPD(2) is a line times the hyperbolic plane of curvature -1/2."""
    time, distance = 1.0, 1.5
    t, r = time / 4, distance / math.sqrt(2)
    integral = quad(
        lambda s: s * math.exp(-s * s / (4 * t)) / math.sqrt(math.cosh(s) - math.cosh(r)), r, 12
    )[0]
    plane = math.sqrt(2) * math.exp(-t / 4) / (4 * math.pi * t) ** 1.5 * integral / 2
    truth = plane / math.sqrt(2 * math.pi * time)
    x, y = SPD(2).unchart(torch.tensor([[0, 0, 0], [0, distance, 0]]).double())
    bias = truth * step_bias(-1, time)
    assert_estimates(estimator(SPD(2), x, y, time, 32), truth, bias, within=0.02 * truth)


def test_flat_bridges_are_brownian_and_need_no_weights(device):
    x, y = torch.tensor([[0.0, 1.0], [2.0, -1.0]], dtype=torch.float64, device=device)
    samples = 8000
    path, log_weights = guided_bridges(
        Euclidean(2), x, y, 2.0, samples=samples, steps=4, generator=seeded()
    )
    assert not log_weights.any()
    assert_close(path[-1], y.expand(samples, 2))
    assert_close(path[2].mean(0), (x + y) / 2)
    # Mirrored pairs halve the independent samples.
    assert (path[2].var(0) / 0.5 - 1).abs().max() < 4 * math.sqrt(4 / samples)


@pytest.mark.parametrize(
    "manifold", [Sphere(4), SPD(3), Product((Sphere(2), SPD(2), PositiveReals(2)))], ids=str
)
def test_volume_growth_is_that_of_the_exponentials_jacobian(manifold):
    coordinates, v = 0.4 * torch.randn(2, manifold.dim, dtype=torch.float64, generator=seeded())
    x = manifold.unchart(coordinates)

    def end(components):
        return manifold.exp(x, manifold.tangent(x, components))

    def log_density(scale):
        columns = jacobian(end, scale * v).T
        return manifold.components(end(scale * v), columns).slogdet().logabsdet

    slope = (log_density(1.0001) - log_density(0.9999)) / 0.0002
    assert_close(volume_growth(manifold, x, manifold.tangent(x, v)), slope)


@pytest.mark.parametrize("manifold", [Sphere(2), SPD(2)], ids=str)
@pytest.mark.parametrize("apart", [0.0, 0.4])
def test_the_estimate_is_differentiable(manifold, apart):
    def estimate(coordinates):
        x, y = manifold.unchart(coordinates)
        return log_heat_kernel(manifold, x, y, 0.2, samples=4, steps=3, generator=seeded())

    coordinates = apart * torch.eye(2, manifold.dim, dtype=torch.float64)
    assert torch.autograd.gradcheck(estimate, coordinates.requires_grad_(), fast_mode=True)
