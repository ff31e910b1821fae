"""The unit sphere, where the square roots of ODFs live."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.geometry.matrices import rotation


def sinc(angle: Tensor) -> Tensor:
    """sin(angle) / angle, which is 1 at 0."""
    return torch.sinc(angle / torch.pi)


def _dot(u: Tensor, v: Tensor) -> Tensor:
    return (u * v).sum(-1, keepdim=True)


def _pole(like: Tensor) -> Tensor:
    return pad(like.new_ones(1), (0, like.shape[-1] - 1))


@dataclass(frozen=True)
class Sphere(Manifold):
    """S^n in R^(n + 1), with its pole at (1, 0, ..., 0), acted on by rotation.

    The `log` chart is the logarithm at the pole (Zhen et al., table 3). Its image is a ball, which
    a flow would leave. The `hemisphere` chart stretches that logarithm's length r to tan r, and so
    maps the points within pi/2 of the pole onto all of R^n.
    """

    n: int
    chart_name: Literal["hemisphere", "log"] = "hemisphere"

    @property
    def dim(self) -> int:
        return self.n

    @property
    def size(self) -> int:
        return self.n + 1

    @property
    def group_dim(self) -> int:
        return self.n * (self.n + 1) // 2

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return (u * v).sum(-1)

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        # acos loses small angles, and asin those near pi.
        return 2 * torch.atan2((x - y).norm(dim=-1), (x + y).norm(dim=-1))

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        angle: Tensor = v.norm(dim=-1, keepdim=True)
        return angle.cos() * x + sinc(angle) * v

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        chord = y - x
        return (chord - _dot(x, chord) * x) / sinc(self.distance(x, y))[..., None]

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return v - _dot(y, v) / (1 + _dot(x, y)) * (x + y)

    def tangent(self, x: Tensor, components: Tensor) -> Tensor:
        return self._reflect(x, pad(components, (1, 0)))

    def components(self, x: Tensor, v: Tensor) -> Tensor:
        return self._reflect(x, v)[..., 1:]

    def chart(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.chart_name == "hemisphere":
            return x[..., 1:] / x[..., :1], -self.size * x[..., 0].log()
        shrink = sinc(self.distance(_pole(x), x))
        return x[..., 1:] / shrink[..., None], -(self.n - 1) * shrink.log()

    def unchart(self, coordinates: Tensor) -> Tensor:
        if self.chart_name == "hemisphere":
            return normalize(pad(coordinates, (1, 0), value=1.0), dim=-1)
        velocity = pad(coordinates, (1, 0))
        return self.exp(_pole(velocity), velocity)

    def act(self, generator: Tensor, x: Tensor) -> Tensor:
        return (rotation(generator, self.size) @ x[..., None])[..., 0]

    @staticmethod
    def _reflect(x: Tensor, v: Tensor) -> Tensor:
        """Mirror v so that the tangent space at x is swapped with that at the nearer pole."""
        normal = x + torch.where(x[..., :1] < 0, -1, 1) * _pole(x)
        return v - 2 * _dot(normal, v) / _dot(normal, normal) * normal
