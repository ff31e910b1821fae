"""Bridges to the diagonal, and the diffusion mean."""

import math

import pytest
import torch
from scipy.optimize import minimize
from torch.testing import assert_close

from bids_odfglow.errors import DataError
from bids_odfglow.geometry.bridges import diagonal_bridges, diagonal_samples, diffusion_mean
from bids_odfglow.geometry.flat import Euclidean
from bids_odfglow.geometry.harmonics import spiral_directions
from bids_odfglow.geometry.means import frechet_mean
from bids_odfglow.geometry.odf import ROOT_SPHERE
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere
from tests.geometry.oracles import assert_estimates, seeded, sphere_heat_kernel

WEIGHTS = torch.tensor([1.0, 2.0, 0.7], dtype=torch.float64)


def scattered(manifold, *shape, spread=0.7):
    noise = torch.randn(*shape, manifold.dim, dtype=torch.float64, generator=seeded(9))
    return manifold.unchart(noise * spread / math.sqrt(manifold.dim))


def test_flat_meeting_points_are_gaussian_about_the_weighted_mean():
    points, time = scattered(Euclidean(2), 3), 0.8
    mean, variance = WEIGHTS @ points / WEIGHTS.sum(), time / WEIGHTS.sum()

    def moments(generator):
        ends = diagonal_samples(
            Euclidean(2), points, WEIGHTS, time, samples=2048, steps=4, generator=generator
        )
        x, y = ((ends - mean) / variance.sqrt()).T
        return torch.stack([x, y, x * x, y * y, x * y, x**4 / 6]).mean(1)

    assert_estimates(moments, torch.tensor([0, 0, 1, 1, 0, 0.5]), within=0.1)
    _, log_weights = diagonal_bridges(Euclidean(2), points, WEIGHTS, time, generator=seeded())
    assert log_weights.std() < 1e-10


def test_on_the_sphere_they_follow_the_product_of_heat_kernels():
    sphere, time, steps = Sphere(2), 0.6, 32
    points = Sphere(2, "log").unchart(torch.tensor([[1.3, 0], [-0.5, 0.1], [-0.4, -0.4]]).double())
    grid = torch.cat([spiral_directions(2000), -spiral_directions(2000)])
    density = math.prod(
        sphere_heat_kernel(2, grid @ x, time / float(w))
        for x, w in zip(points, WEIGHTS, strict=True)
    )
    truth = density @ grid / density.sum()

    def estimate(generator, weighted=True):
        ends, log_weights = diagonal_bridges(
            sphere, points, WEIGHTS, time, samples=512, steps=steps, generator=generator
        )
        return log_weights.softmax(0) @ ends if weighted else ends.mean(0)

    # A geodesic walk with steps of variance h errs by about h / 6.
    bias = time / steps / 6
    assert_estimates(estimate, truth, bias, within=0.015)
    with pytest.raises(AssertionError):
        assert_estimates(lambda generator: estimate(generator, False), truth, bias, within=math.inf)


def test_resampling_follows_the_weights():
    arguments = Sphere(2), scattered(Sphere(2), 3, spread=1.5), WEIGHTS, 1.0

    def difference(generator):
        options = {"samples": 1024, "steps": 4}
        twin = seeded(generator.initial_seed())
        ends, log_weights = diagonal_bridges(*arguments, **options, generator=twin)
        chosen = diagonal_samples(*arguments, **options, generator=generator)
        distances, rows = torch.cdist(chosen, ends).min(1)
        assert distances.max() < 1e-6
        return log_weights[rows].mean() - log_weights.softmax(0) @ log_weights

    assert_estimates(difference, 0.0, within=0.05)


@pytest.mark.parametrize("manifold", [Sphere(2), ROOT_SPHERE, SPD(2)], ids=str)
@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["equal", "unequal"])
def test_the_diffusion_mean_tends_to_the_frechet_mean(manifold, weights, device):
    points = scattered(manifold, 2, 3).to(device)
    weights = None if weights is None else weights.to(device)
    frechet = frechet_mean(manifold, points, weights)
    gaps = [
        manifold.distance(
            diffusion_mean(manifold, points, weights, time, samples=32, generator=seeded()), frechet
        ).max()
        for time in (1e-2, 1e-4, 1e-6)
    ]
    assert gaps[0] > 10 * gaps[1] > 100 * gaps[2]
    assert gaps[2] < 1e-5


def test_with_equal_weights_it_maximises_the_spheres_exact_likelihood():
    sphere, time, steps = Sphere(12), 0.1, 16
    along = torch.tensor([1.3, -0.3, -0.35, -0.25, -0.3], dtype=torch.float64)
    points = Sphere(12, "log").unchart(torch.nn.functional.pad(along[:, None], (0, 11)))

    def cost(place):
        return -float(sphere_heat_kernel(12, (along - place[0]).cos(), time).log().sum())

    peak = minimize(cost, [0.0], method="Nelder-Mead", options={"xatol": 1e-7}).x[0]
    shift = abs(peak - along.mean())

    def estimate(generator):
        mean = diffusion_mean(sphere, points, None, time, steps=steps, generator=generator)
        return torch.atan2(mean[1], mean[0])

    assert_estimates(estimate, peak, 2 * shift / steps, within=shift / 4)


def test_blocks_of_voxels_give_the_same_means():
    points, generator = scattered(ROOT_SPHERE, 6, 10), seeded()
    whole = diffusion_mean(ROOT_SPHERE, points, None, 0.01, generator=generator)
    parts = [
        diffusion_mean(ROOT_SPHERE, p, None, 0.01, generator=generator) for p in points.split(4)
    ]
    assert_close(torch.cat(parts), whole)


@pytest.mark.parametrize("manifold", [Sphere(2), SPD(2)], ids=str)
def test_the_mean_is_differentiable_in_points_and_weights(manifold):
    def mean(coordinates, weights=None):
        points = manifold.unchart(coordinates)
        return diffusion_mean(
            manifold, points, weights, 0.1, samples=4, steps=2, generator=seeded()
        )

    coordinates = manifold.chart(scattered(manifold, 3))[0].requires_grad_()
    for inputs in ((coordinates,), (coordinates, WEIGHTS.clone().requires_grad_())):
        assert torch.autograd.gradcheck(mean, inputs, fast_mode=True)


@pytest.mark.parametrize(
    ("weights", "time", "message"),
    [
        (None, 0.0, "must be positive"),
        (None, math.nan, "must be positive"),
        (None, 1.0, "at most 0.0909"),
        (torch.tensor([1.0, 0.0, 1.0]), 0.01, "positive weights"),
    ],
)
def test_what_bridges_cannot_do_is_refused(weights, time, message):
    with pytest.raises(DataError, match=message):
        diffusion_mean(ROOT_SPHERE, scattered(ROOT_SPHERE, 3), weights, time, generator=seeded())
