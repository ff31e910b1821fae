"""Products of manifolds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from bids_odfglow.geometry.manifold import Manifold


@dataclass(frozen=True)
class Product(Manifold):
    """M_1 x ... x M_k: a point is its factors' points, joined end to end."""

    factors: tuple[Manifold, ...]

    @property
    def dim(self) -> int:
        return sum(m.dim for m in self.factors)

    @property
    def size(self) -> int:
        return sum(m.size for m in self.factors)

    @property
    def group_dim(self) -> int:
        return sum(m.group_dim for m in self.factors)

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return torch.stack([m.inner(*parts) for m, parts in self._each(x, u, v)]).sum(0)

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        length: Tensor = torch.stack([m.distance(*p) for m, p in self._each(x, y)]).norm(dim=0)
        return length

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return torch.cat([m.exp(*parts) for m, parts in self._each(x, v)], -1)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return torch.cat([m.log(*parts) for m, parts in self._each(x, y)], -1)

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return torch.cat([m.transport(*parts) for m, parts in self._each(x, y, v)], -1)

    def tangent(self, x: Tensor, components: Tensor) -> Tensor:
        parts = zip(self._each(x), self._split(components, "dim"), strict=True)
        return torch.cat([m.tangent(point, part) for (m, (point,)), part in parts], -1)

    def components(self, x: Tensor, v: Tensor) -> Tensor:
        return torch.cat([m.components(*parts) for m, parts in self._each(x, v)], -1)

    def chart(self, x: Tensor) -> tuple[Tensor, Tensor]:
        coordinates, logdets = zip(*(m.chart(*parts) for m, parts in self._each(x)), strict=True)
        return torch.cat(coordinates, -1), torch.stack(logdets).sum(0)

    def unchart(self, coordinates: Tensor) -> Tensor:
        parts = zip(self.factors, self._split(coordinates, "dim"), strict=True)
        return torch.cat([m.unchart(part) for m, part in parts], -1)

    def act(self, generator: Tensor, x: Tensor) -> Tensor:
        parts = zip(self._each(x), self._split(generator, "group_dim"), strict=True)
        return torch.cat([m.act(part, point) for (m, (point,)), part in parts], -1)

    def _split(self, array: Tensor, by: Literal["size", "dim", "group_dim"]) -> tuple[Tensor, ...]:
        return torch.split(array, [getattr(m, by) for m in self.factors], -1)

    def _each(self, *arrays: Tensor) -> Iterator[tuple[Manifold, tuple[Tensor, ...]]]:
        parts = zip(*(self._split(array, "size") for array in arrays), strict=True)
        return zip(self.factors, parts, strict=True)
