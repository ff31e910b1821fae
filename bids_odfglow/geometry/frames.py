"""The orthonormal frame bundle, and the development of flat paths into it."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from bids_odfglow.geometry.manifold import Manifold


@dataclass(frozen=True, eq=False)
class Frames:
    """Points (..., size), each with an orthonormal basis (..., dim, size) of its tangent space.

    A frame u reads a flat vector v as the tangent vector u v.
    """

    manifold: Manifold
    points: Tensor
    axes: Tensor

    @classmethod
    def at(cls, manifold: Manifold, points: Tensor) -> Self:
        """The manifold's own frames at these points."""
        return cls(manifold, points, manifold.frame(points))

    def rotated(self, orthogonal: Tensor) -> Self:
        """u a, for a (..., dim, dim) in O(dim): the frame that reads v as u reads a v."""
        return replace(self, axes=orthogonal.mT @ self.axes)

    def flowed(self, vectors: Tensor) -> Self:
        """The horizontal flow: carry each frame along the geodesic with velocity u v."""
        ends = self.manifold.exp(self.points, (vectors[..., None] * self.axes).sum(-2))
        axes = self.manifold.transport(self.points[..., None, :], ends[..., None, :], self.axes)
        return replace(self, points=ends, axes=axes)

    def developed(self, increments: Tensor) -> Self:
        """Roll each frame along each flat path (paths, steps, dim), giving frames (..., paths).

        For Brownian increments this solves dU = sum_i H_i(U) o dW_i, with an error in
        expectations that is proportional to the step.
        """
        frames = replace(self, points=self.points[..., None, :], axes=self.axes[..., None, :, :])
        for step in increments.unbind(-2):
            frames = frames.flowed(step)
        return frames


def antithetic_noise(shape: tuple[int, ...], generator: torch.Generator, like: Tensor) -> Tensor:
    """Standard normal values, of which the second half along the first axis negates the first."""
    count, *rest = shape
    half = torch.randn(
        (count + 1) // 2, *rest, generator=generator, dtype=like.dtype, device=generator.device
    ).to(like.device)
    return torch.cat([half, -half])[:count]
