"""Convolutions on the frame bundle (Sommer and Bronstein 2020).

Both are one sum over flat paths W, each developed from the frame u to a frame U:

    (k * f)(u) = sum over paths of weight k(-W_end) f(U_end).

Straight paths give the directional convolution, and Brownian ones the stochastic convolution.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.geometry.frames import Frames

FrameFunction = Callable[[Frames], Tensor]
"""From frames (...) to values (..., channels)."""
Kernel = Callable[[Tensor], Tensor]
"""From flat vectors (paths, dim) to scalars (paths,) or matrices (paths, out, channels)."""


@dataclass(frozen=True, eq=False)
class Paths:
    """A measure on flat paths: their steps (paths, steps, dim) and weights (paths,)."""

    increments: Tensor
    weights: Tensor

    @property
    def ends(self) -> Tensor:
        return self.increments.sum(1)


def straight_paths(dim: int, radius: float, nodes: int = 16) -> Paths:
    """Lebesgue measure on the cube within `radius` of zero, by nodes^dim Gauss-Legendre points."""
    places, weights = (radius * torch.from_numpy(v) for v in np.polynomial.legendre.leggauss(nodes))
    grid = torch.cartesian_prod(*[torch.arange(nodes)] * dim).view(-1, dim)
    return Paths(places[grid][:, None], weights[grid].prod(1))


def brownian_paths(
    dim: int, time: float, *, samples: int = 4096, steps: int = 32, generator: torch.Generator
) -> Paths:
    """Wiener measure up to `time`, by independent samples."""
    noise = torch.randn(
        samples, steps, dim, generator=generator, dtype=torch.float64, device=generator.device
    )
    return Paths(noise * math.sqrt(time / steps), noise.new_full((samples,), 1 / samples))


def convolve(kernel: Kernel, function: FrameFunction, paths: Paths) -> FrameFunction:
    """k * f, which is again a function of frames.

    With `straight_paths` it is the integral of k(-v) f(u carried along the geodesic u v) dv, and
    with `brownian_paths` it is E[k(-W_T) f(U_T)]. A scalar kernel treats each channel alike.
    """

    def convolved(frames: Frames) -> Tensor:
        weights, values = _terms(kernel, function, paths, frames)
        if weights.ndim == 1:
            return weights @ values
        return torch.einsum("poc,...pc->...o", weights, values)

    return convolved


def convolve_in_stages(
    stages: Sequence[tuple[Kernel, Paths]],
    function: FrameFunction,
    activation: Callable[[Tensor], Tensor],
) -> FrameFunction:
    """phi(k_n * phi(... phi(k_1 * f))). Its cost is the product of the stages' numbers of paths."""

    def activated(inner: FrameFunction) -> FrameFunction:
        return lambda frames: activation(inner(frames))

    for kernel, paths in stages:
        function = activated(convolve(kernel, function, paths))
    return function


def precompute(
    kernels: Callable[[Tensor], Tensor], functions: FrameFunction, paths: Paths, frames: Frames
) -> Tensor:
    """The joint density of W_end and U_end, in a basis of kernels and a basis of functions.

    For kernels (paths, a) and functions (..., b) the result is rho (..., a, b). The convolution
    of any sum_a k_a kernel_a with any sum_b f_b function_b is then the product k rho f.
    """
    weights, values = _terms(kernels, functions, paths, frames)
    return weights.T @ values


def _terms(
    kernel: Kernel, function: FrameFunction, paths: Paths, frames: Frames
) -> tuple[Tensor, Tensor]:
    """weight k(-W_end), of shape (paths, ...), and f(U_end), of shape (..., paths, channels)."""
    like = frames.points
    weighted = kernel(-paths.ends.to(like)).movedim(0, -1) * paths.weights.to(like)
    return weighted.movedim(-1, 0), function(frames.developed(paths.increments.to(like)))
