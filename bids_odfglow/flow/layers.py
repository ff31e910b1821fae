"""The invertible layers of Zhen et al., table 2, in chart coordinates.

The paper leaves and re-enters the chart around every layer. Those maps cancel, so a stream enters
once, and its layers act on arrays (..., channels). `forward` and `inverse` both return the value
and, for each site (...), the log-determinant of the map that they applied.

`point` is the number of adjacent channels that make one manifold point. Layers keep them together.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from bids_odfglow.flow.grids import squeeze, unsqueeze
from bids_odfglow.flow.networks import coupling_network
from bids_odfglow.flow.presets import Architecture
from bids_odfglow.geometry.matrices import skew

Flowed = tuple[Tensor, Tensor]


class Layer(nn.Module, ABC):
    @abstractmethod
    def forward(self, x: Tensor) -> Flowed:
        """Towards the latent."""

    @abstractmethod
    def inverse(self, y: Tensor) -> Flowed:
        """Towards the data."""


@dataclass(frozen=True)
class Addition:
    """T as a translation of the chart, which is also table 3's action on the positive reals."""

    def count(self, channels: int) -> int:
        return channels

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        return x + t


@dataclass(frozen=True)
class Turning:
    """T in table 3's SO(m): each point turns about the chart's origin, in m // 2 fixed planes."""

    point: int

    def count(self, channels: int) -> int:
        return channels // self.point * (self.point // 2)

    def __call__(self, x: Tensor, t: Tensor) -> Tensor:
        planes = self.point // 2
        u, v, rest = x.unflatten(-1, (-1, self.point)).split([planes, planes, self.point % 2], -1)
        angle = t.unflatten(-1, (-1, planes))
        cos, sin = angle.cos(), angle.sin()
        return torch.cat([cos * u - sin * v, sin * u + cos * v, rest], -1).flatten(-2)


Shift = Addition | Turning


class ActNorm(Layer):
    """y = (S x) . T, with S diagonal (equations 10, 13 and 16)."""

    def __init__(self, channels: int, shift: Shift) -> None:
        super().__init__()
        self.shift = shift
        self.log_s = nn.Parameter(torch.zeros(channels))
        self.t = nn.Parameter(torch.zeros(shift.count(channels)))

    def forward(self, x: Tensor) -> Flowed:
        return self.shift(x * self.log_s.exp(), self.t), self.log_s.sum().expand(x.shape[:-1])

    def inverse(self, y: Tensor) -> Flowed:
        return self.shift(y, -self.t) * (-self.log_s).exp(), -self.log_s.sum().expand(y.shape[:-1])

    @torch.no_grad()
    def standardize(self, x: Tensor) -> None:
        """Give this batch unit spread, and zero mean where T can centre it."""
        rows = x.flatten(0, -2)
        mean = rows.mean(0) if isinstance(self.shift, Addition) else 0
        spread = (rows - mean).square().mean(0).sqrt().clamp_min(1e-4)
        self.log_s.copy_(-spread.log())
        if isinstance(self.shift, Addition):
            self.t.copy_(-mean / spread)


class Rotation(Layer):
    """y = R x across a site's points: the 1 x 1 convolution (equations 11, 14 and 17)."""

    def __init__(self, channels: int, point: int) -> None:
        super().__init__()
        self.points = channels // point
        self.generator = nn.Parameter(torch.zeros(self.points * (self.points - 1) // 2))

    def forward(self, x: Tensor) -> Flowed:
        return self._mix(x, self._matrix())

    def inverse(self, y: Tensor) -> Flowed:
        return self._mix(y, self._matrix().T)

    def _matrix(self) -> Tensor:
        """The Cayley transform, which unlike the exponential never makes a GPU wait for the CPU."""
        half = skew(self.generator, self.points) / 2
        identity = torch.eye(self.points, dtype=half.dtype, device=half.device)
        matrix: Tensor = torch.linalg.solve_ex(identity - half, identity + half).result
        return matrix

    def _mix(self, x: Tensor, matrix: Tensor) -> Flowed:
        # `@` would make a tiny product of each site, where this makes one of them all.
        mixed = torch.tensordot(x.unflatten(-1, (self.points, -1)), matrix, ([-2], [1]))
        return mixed.mT.flatten(-2), x.new_zeros(x.shape[:-1])


class AffineCoupling(Layer):
    """y_a = x_a and y_b = (S x_b) . T, with S, T = NN(x_a) (equations 12, 15 and 19).

    With NanoFlow's sharing the channels form several (a, b) pairs, and one network serves them all.
    """

    def __init__(
        self, channels: int, point: int, shift: Shift, architecture: Architecture, swap: bool
    ) -> None:
        super().__init__()
        points = channels // point
        most = max(1, min(architecture.shared_slices, points // 2))
        self.pairs = max(count for count in range(1, most + 1) if points % count == 0)
        self.shift, self.swap = shift, swap
        first = points // self.pairs // 2 * point
        self.halves = [first, channels // self.pairs - first]
        kept, changed = reversed(self.halves) if swap else self.halves
        self.outputs = [changed, shift.count(changed)]
        self.network = coupling_network(kept, sum(self.outputs), architecture)

    def forward(self, x: Tensor) -> Flowed:
        a, b, log_s, t = self._split(x)
        return self._join(a, self.shift(b * log_s.exp(), t)), log_s.sum((-2, -1))

    def inverse(self, y: Tensor) -> Flowed:
        a, b, log_s, t = self._split(y)
        return self._join(a, self.shift(b, -t) * (-log_s).exp()), -log_s.sum((-2, -1))

    def _split(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        halves = x.unflatten(-1, (self.pairs, -1)).split(self.halves, -1)
        a, b = reversed(halves) if self.swap else halves
        log_s, t = self.network(a.contiguous()).split(self.outputs, -1)
        # A bounded scale keeps the inverse well conditioned on latents unlike any in training.
        return a, b, log_s.tanh(), t

    def _join(self, a: Tensor, b: Tensor) -> Tensor:
        return torch.cat([b, a] if self.swap else [a, b], -1).flatten(-2)


class Chain(Layer):
    """f_K o ... o f_1, whose log-determinants add (equation 4)."""

    def __init__(self, layers: Iterable[Layer]) -> None:
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x: Tensor) -> Flowed:
        return self._through(self.layers, x)

    def inverse(self, y: Tensor) -> Flowed:
        layers = [layer for layer in self.layers if isinstance(layer, Layer)]
        return self._through([layer.inverse for layer in reversed(layers)], y)

    @staticmethod
    def _through(maps: Iterable[Callable[[Tensor], Flowed]], x: Tensor) -> Flowed:
        total = x.new_zeros(x.shape[:-1])
        for apply in maps:
            x, logdet = apply(x)
            total = total + logdet
        return x, total


class _Around(Layer):
    """A layer that runs another on a rearrangement of its input."""

    def __init__(self, inner: Layer) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, x: Tensor) -> Flowed:
        return self._around(self.inner, x)

    def inverse(self, y: Tensor) -> Flowed:
        return self._around(self.inner.inverse, y)

    @abstractmethod
    def _around(self, apply: Callable[[Tensor], Flowed], x: Tensor) -> Flowed: ...


class Squeeze(_Around):
    """Runs a layer at half the resolution, and unfolds its result onto the original grid."""

    def _around(self, apply: Callable[[Tensor], Flowed], x: Tensor) -> Flowed:
        y, logdet = apply(squeeze(x))
        cell = y.shape[-1] // x.shape[-1]
        shares = (logdet / cell)[..., None].expand(*logdet.shape, cell)
        return unsqueeze(y), unsqueeze(shares)[..., 0]


class Split(_Around):
    """Sends half of the channels through a layer, and the other half straight to the latent."""

    def _around(self, apply: Callable[[Tensor], Flowed], x: Tensor) -> Flowed:
        onward, finished = x.chunk(2, -1)
        onward, logdet = apply(onward)
        return torch.cat([onward, finished], -1), logdet
