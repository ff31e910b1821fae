"""Learned convolutions over an ODF's directions, as layers on its harmonics.

An ODF depends on a direction and not on a frame. The result does too only if the kernel is
radial, and then the layer commutes with rotations and its precomputed density is diagonal: one
number for each kernel and degree.
"""

import math
from functools import cache

import torch
from torch import Tensor, nn

from bids_odfglow.geometry.frames import Frames
from bids_odfglow.geometry.harmonics import degrees_and_phases, harmonics
from bids_odfglow.geometry.horizontal import Paths, brownian_paths, precompute, straight_paths
from bids_odfglow.geometry.odf import ROOT_ORDER
from bids_odfglow.geometry.sphere import Sphere

PRECOMPUTED_PATHS = 2**14
PRECOMPUTED_STEPS = 16


class AngularConvolution(nn.Module):
    """Maps harmonics (..., inputs, count) to (..., outputs, count) by one batched matrix product.

    The kernel between two channels is sum_a weight_a J_0(frequency_a |v|), and `density`
    (kernels, count) holds what each term does to each harmonic. It is saved with the weights.
    """

    density: Tensor
    gains: Tensor

    def __init__(self, inputs: int, outputs: int, density: Tensor) -> None:
        super().__init__()
        self.register_buffer("density", density.to(torch.get_default_dtype(), copy=True))
        # Each term starts with the same gain, and together they keep the input's variance.
        gains = self.density.square().mean(1).mul(inputs * len(density)).rsqrt()
        self.register_buffer("gains", gains)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, len(density)))

    @property
    def kernel(self) -> Tensor:
        """The coefficients (outputs, inputs, kernels) of the Bessel functions."""
        return self.weight * self.gains

    def forward(self, coefficients: Tensor) -> Tensor:
        return torch.einsum("...ih,oih->...oh", coefficients, self.kernel @ self.density)


class DirectionalConvolution(AngularConvolution):
    """Along geodesics, with kernels that (1 - |v|^2 / radius^2)^2 tapers to zero at `radius`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernels: int = 3,
        radius: float = 1.0,
        order: int = ROOT_ORDER,
    ) -> None:
        super().__init__(inputs, outputs, _directional_density(kernels, radius, order))


class StochasticConvolution(AngularConvolution):
    """Along Brownian paths that run for `time`."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernels: int = 3,
        time: float = 0.1,
        order: int = ROOT_ORDER,
    ) -> None:
        super().__init__(inputs, outputs, _stochastic_density(kernels, time, order))


def bessel_kernels(vectors: Tensor, kernels: int, order: int = ROOT_ORDER) -> Tensor:
    """J_0(frequency |v|), of shape (..., kernels), for frequencies evenly from 0 to `order`.

    Each passes mostly the degrees near its frequency.
    """
    frequencies = torch.linspace(0, order, kernels).to(vectors)
    values: Tensor = torch.special.bessel_j0(vectors.norm(dim=-1, keepdim=True) * frequencies)
    return values


@cache
def _directional_density(kernels: int, radius: float, order: int) -> Tensor:
    paths = straight_paths(2, radius, nodes=64)
    taper = (1 - paths.ends.square().sum(1) / radius**2).clamp_min(0).square()
    return _density(Paths(paths.increments, paths.weights * taper), kernels, order)


@cache
def _stochastic_density(kernels: int, time: float, order: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    paths = brownian_paths(
        2, time, samples=PRECOMPUTED_PATHS, steps=PRECOMPUTED_STEPS, generator=generator
    )
    return _density(paths, kernels, order)


def _density(paths: Paths, kernels: int, order: int) -> Tensor:
    """By symmetry, a degree's factor is what its Legendre polynomial becomes at the pole."""
    degrees, phases = degrees_and_phases(order)
    pole = Frames.at(Sphere(2), torch.tensor([0.0, 0.0, 1.0], dtype=torch.float64))
    zonal = precompute(
        lambda vectors: bessel_kernels(vectors, kernels, order),
        lambda frames: harmonics(frames.points, order)[..., phases == 0],
        paths,
        pole,
    )
    return zonal[:, degrees // 2] * (4 * math.pi / (2 * degrees + 1).double()).sqrt()
