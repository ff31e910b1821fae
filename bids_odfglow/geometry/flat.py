"""The manifolds without curvature: Euclidean space and the positive reals."""

from dataclasses import dataclass

import torch
from torch import Tensor

from bids_odfglow.geometry.manifold import Manifold


@dataclass(frozen=True)
class _Flat(Manifold):
    n: int = 1

    @property
    def dim(self) -> int:
        return self.n

    @property
    def size(self) -> int:
        return self.n

    @property
    def group_dim(self) -> int:
        return self.n

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return (self.components(x, u) * self.components(x, v)).sum(-1)

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        length: Tensor = self.components(x, self.log(x, y)).norm(dim=-1)
        return length

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.tangent(y, self.components(x, v))

    def act(self, generator: Tensor, x: Tensor) -> Tensor:
        return self.exp(x, self.tangent(x, generator))


class Euclidean(_Flat):
    """R^n, acted on by translation."""

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return x + v

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return y - x

    def tangent(self, x: Tensor, components: Tensor) -> Tensor:
        return components.expand(torch.broadcast_shapes(x.shape, components.shape))

    def components(self, x: Tensor, v: Tensor) -> Tensor:
        return self.tangent(x, v)

    def chart(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x, x.new_zeros(x.shape[:-1])

    def unchart(self, coordinates: Tensor) -> Tensor:
        return coordinates


class PositiveReals(_Flat):
    """R_+^n with d(x, y) = |log(x / y)|, acted on by scaling (Zhen et al., table 3)."""

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return x * (v / x).exp()

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return x * (y / x).log()

    def tangent(self, x: Tensor, components: Tensor) -> Tensor:
        return x * components

    def components(self, x: Tensor, v: Tensor) -> Tensor:
        return v / x

    def chart(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x.log(), x.new_zeros(x.shape[:-1])

    def unchart(self, coordinates: Tensor) -> Tensor:
        return coordinates.exp()
