"""The laws of the directional and the stochastic convolution."""

import math

import pytest
import torch
from scipy.special import eval_gegenbauer
from torch.nn.functional import normalize
from torch.testing import assert_close

from bids_odfglow.geometry.flat import Euclidean
from bids_odfglow.geometry.frames import Frames
from bids_odfglow.geometry.horizontal import (
    Paths,
    brownian_paths,
    convolve,
    convolve_in_stages,
    precompute,
    straight_paths,
)
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere
from tests.geometry.oracles import assert_estimates, seeded


def vector(*values):
    return torch.tensor(values, dtype=torch.float64)


WAVE = vector(1.3, -0.7)
PLANE = Frames.at(Euclidean(2), vector([0.2, 0.5], [-1.0, 0.3], [0.9, -0.6]))
GLOBE = Frames.at(Sphere(2), normalize(vector(0.5, -0.3, 0.8), dim=0))


def wave(frames):
    return (frames.points @ WAVE.to(frames.points)).cos()[..., None]


def first_axis(frames):
    return frames.axes[..., 0, :]


def gaussian(centre, width):
    def density(v):
        squares = (v - centre.to(v)).square().sum(-1)
        return (-squares / (2 * width**2)).exp() / (2 * math.pi * width**2)

    return density


def tilted(slope):
    return lambda v: (v @ slope).exp()


def one(v):
    return torch.ones_like(v[:, 0])


def test_in_flat_space_directional_convolution_is_ordinary(device):
    centre, width = vector(0.3, -0.2), 0.25
    frames = Frames.at(Euclidean(2), PLANE.points.to(device))
    found = convolve(gaussian(centre, width), wave, straight_paths(2, 2.0, nodes=48))(frames)
    exact = math.exp(-(WAVE @ WAVE) * width**2 / 2) * ((PLANE.points - centre) @ WAVE).cos()
    assert_close(found[:, 0].cpu(), exact)


def test_in_flat_space_stochastic_convolution_is_by_the_kernel_times_a_gaussian():
    time, kernel = 0.4, tilted(vector(0.8, 0.5))
    density = gaussian(vector(0, 0), math.sqrt(time))
    ordinary = convolve(lambda v: kernel(v) * density(v), wave, straight_paths(2, 5.0, nodes=48))

    def estimate(generator):
        return convolve(kernel, wave, brownian_paths(2, time, steps=2, generator=generator))(PLANE)

    assert_estimates(estimate, ordinary(PLANE), within=0.03)


def test_transport_round_a_loop_turns_a_frame_by_the_enclosed_area():
    a, b, c = normalize(torch.randn(3, 50, 3, dtype=torch.float64, generator=seeded()), dim=-1)
    start = frames = Frames.at(Sphere(2), a)
    for corner in (b, c, a):
        velocity = frames.manifold.log(frames.points, corner)
        frames = frames.flowed((frames.axes * velocity[:, None]).sum(-1))
    dot, cross = torch.linalg.vecdot, torch.linalg.cross
    area = 2 * torch.atan2(dot(a, cross(b, c)), 1 + dot(a, b) + dot(b, c) + dot(c, a))
    before = first_axis(start)
    turned = area.cos()[:, None] * before + area.sin()[:, None] * cross(a, before)
    assert_close(frames.points, a)
    assert_close(first_axis(frames), turned)


@pytest.mark.parametrize("manifold", [Sphere(5), SPD(3)], ids=str)
def test_developed_frames_stay_orthonormal(manifold):
    start = Frames.at(manifold, manifold.unchart(torch.full((manifold.dim,), 0.2).double()))
    paths = brownian_paths(manifold.dim, 0.5, samples=8, generator=seeded())
    frames = start.developed(paths.increments)
    components = manifold.components(frames.points[:, None], frames.axes)
    assert_close(components @ components.mT, torch.eye(manifold.dim).double().expand(8, -1, -1))


def commutator(function, frames, size):
    """For kernels with unit mass and first moments size e_1 and size e_2."""
    paths = straight_paths(2, 3 * size, nodes=16)
    first, second = (gaussian(-size * axis, 0.4 * size) for axis in torch.eye(2).double())
    forwards = convolve(second, convolve(first, function, paths), paths)(frames)
    return forwards - convolve(first, convolve(second, function, paths), paths)(frames)


def test_directional_convolutions_commute_in_flat_space():
    def function(frames):
        return wave(frames) * first_axis(frames)

    assert commutator(function, Frames.at(Euclidean(2), PLANE.points[0]), 0.3).abs().max() < 1e-12


def test_on_the_sphere_their_commutator_tends_to_the_curvature_term():
    """[H_2, H_1] u_1 = R(u_1, u_2) u_1 = -u_2, and the next term is one order smaller."""
    for size in (0.2, 0.05, 0.0125):
        error = commutator(first_axis, GLOBE, size) / size**2 + GLOBE.axes[1]
        assert error.norm() < size


@pytest.mark.parametrize(("dim", "time"), [(2, 0.25), (5, 0.1), (12, 0.04)])
def test_brownian_motion_on_a_sphere_damps_each_degree(dim, time):
    sphere, steps, degrees = Sphere(dim), 10, torch.tensor([1.0, 2.0, 3.0]).double()
    start = Frames.at(sphere, sphere.unchart(torch.full((dim,), 0.3).double()))

    def position_and_harmonics(frames):
        cosines = (frames.points @ start.points)[:, None]
        zonal, peak = (
            eval_gegenbauer(degrees.numpy(), (dim - 1) / 2, t) for t in (cosines.numpy(), 1)
        )
        return torch.cat([frames.points, torch.from_numpy(zonal / peak)], -1)

    def estimate(generator):
        paths = brownian_paths(dim, time, samples=512, steps=steps, generator=generator)
        return convolve(one, position_and_harmonics, paths)(start)

    rates = degrees * (degrees + dim - 1)
    truth = torch.cat([math.exp(-dim * time / 2) * start.points, (-rates * time / 2).exp()])
    # A geodesic step of variance h damps by a further rate (dim - 1) h^2 / 12.
    bias = truth.abs() * rates.max() * (dim - 1) * time**2 / steps / 12
    assert_estimates(estimate, truth, bias, within=0.03)


def test_two_stages_of_half_the_time_compose():
    time, first, second = 1.0, tilted(vector(0.6, 0)), tilted(vector(0, 0.6))

    def difference(generator):
        inner, outer = (
            brownian_paths(2, time / 2, samples=160, steps=2, generator=generator) for _ in range(2)
        )
        staged = convolve(second, convolve(first, first_axis, inner), outer)(GLOBE)
        whole = brownian_paths(2, time, steps=4, generator=generator).increments
        weights = second(-whole[:, :2].sum(1)) * first(-whole[:, 2:].sum(1))
        return staged - (weights[:, None] * first_axis(GLOBE.developed(whole))).mean(0)

    assert_estimates(difference, 0.0, within=0.08)


@pytest.mark.parametrize("mirror", [1, -1])
def test_turning_the_frame_and_the_kernel_together_changes_nothing(mirror):
    turn = vector([0.6, -0.8 * mirror], [0.8, 0.6 * mirror])
    kernel = tilted(vector(0.2, 1.0))

    def difference(generator, turned_kernel=lambda v: kernel(v @ turn.T)):
        paths = brownian_paths(2, 0.5, samples=2048, steps=4, generator=generator)
        left = convolve(kernel, lambda u: first_axis(u.rotated(turn)), paths)(GLOBE)
        return left - convolve(turned_kernel, first_axis, paths)(GLOBE.rotated(turn))

    assert_estimates(difference, 0.0, within=0.05)
    with pytest.raises(AssertionError):
        assert_estimates(lambda generator: difference(generator, kernel), 0.0, within=math.inf)


def test_matrix_kernels_and_the_precomputed_density_agree_with_scalar_kernels():
    paths = brownian_paths(2, 0.3, samples=64, steps=4, generator=seeded())
    mixing = torch.randn(2, 4, 3, dtype=torch.float64, generator=seeded())
    by_scalars = torch.stack(
        [convolve(lambda v, a=a: v[:, a].exp(), first_axis, paths)(GLOBE) for a in range(2)]
    )
    assert_close(precompute(torch.exp, first_axis, paths, GLOBE), by_scalars)
    mixed = convolve(lambda v: torch.einsum("pa,aoc->poc", v.exp(), mixing), first_axis, paths)
    assert_close(mixed(GLOBE), torch.einsum("aoc,ac->o", mixing, by_scalars))


def test_stages_apply_the_activation_after_each_convolution():
    shift = vector(0.3, 0.1)
    stage = (lambda v: 2 * one(v), Paths(shift[None, None], vector(1.0)))
    found = convolve_in_stages([stage, stage], wave, torch.tanh)(PLANE)[:, 0]
    assert_close(found, (2 * (2 * ((PLANE.points + 2 * shift) @ WAVE).cos()).tanh()).tanh())


def test_gradients_reach_the_kernel_and_the_point():
    paths = brownian_paths(2, 0.3, samples=8, steps=3, generator=seeded())

    def convolved(slope, coordinates):
        frames = Frames.at(Sphere(2), Sphere(2).unchart(coordinates))
        return convolve(tilted(slope), first_axis, paths)(frames)

    inputs = vector(0.3, -0.5).requires_grad_(), vector(0, 0).requires_grad_()
    assert torch.autograd.gradcheck(convolved, inputs)
