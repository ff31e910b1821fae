"""Symmetric positive definite matrices, where diffusion tensors live."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations
from typing import Literal

import torch
from torch import Tensor

from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.geometry.matrices import congruence, multiplicities, pack, spectral, unpack


def _apply(function: Callable[[Tensor], Tensor], packed: Tensor) -> Tensor:
    return spectral(function, unpack(packed))[0]


def _log_sinhc(x: Tensor) -> Tensor:
    """log(sinh(x) / x), by its series near 0."""
    small = x.abs() < 1e-2
    safe = torch.where(small, 1.0, x)
    return torch.where(small, x**2 / 6 - x**4 / 180, (safe.sinh() / safe).log())


@dataclass(frozen=True)
class SPD(Manifold):
    """SPD(n), packed as upper triangles, with d(X, Y) = |log(X^-1/2 Y X^-1/2)|.

    GL(n) acts by X -> A X A'. The `log` chart is the matrix logarithm, scaled so that lengths are
    Frobenius norms. The `cholesky` chart is that of Zhen et al. (table 3), with the factor's
    diagonal replaced by its logarithm so that it covers all of R^dim.
    """

    n: int = 3
    chart_name: Literal["log", "cholesky"] = "log"

    @property
    def dim(self) -> int:
        return self.n * (self.n + 1) // 2

    @property
    def size(self) -> int:
        return self.dim

    @property
    def group_dim(self) -> int:
        return self.n**2

    def inner(self, x: Tensor, u: Tensor, v: Tensor) -> Tensor:
        return (self.components(x, u) * self.components(x, v)).sum(-1)

    def distance(self, x: Tensor, y: Tensor) -> Tensor:
        relative = congruence(_apply(torch.rsqrt, x), y)
        length: Tensor = spectral(torch.log, unpack(relative))[1].norm(dim=-1)
        return length

    def exp(self, x: Tensor, v: Tensor) -> Tensor:
        return self._at_identity(torch.exp, x, v)

    def log(self, x: Tensor, y: Tensor) -> Tensor:
        return self._at_identity(torch.log, x, y)

    def transport(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        whiten = _apply(torch.rsqrt, x)
        halfway = _apply(torch.sqrt, congruence(whiten, y))
        return congruence(unpack(x) @ whiten @ halfway @ whiten, v)

    def tangent(self, x: Tensor, components: Tensor) -> Tensor:
        return congruence(_apply(torch.sqrt, x), components / self._frobenius(x))

    def components(self, x: Tensor, v: Tensor) -> Tensor:
        return congruence(_apply(torch.rsqrt, x), v) * self._frobenius(x)

    def chart(self, x: Tensor) -> tuple[Tensor, Tensor]:
        if self.chart_name == "log":
            logarithm, values = spectral(torch.log, unpack(x))
            logdet = x.new_zeros(x.shape[:-1])
            for first, second in combinations(values.unbind(-1), 2):
                logdet = logdet - _log_sinhc((first - second) / 2)
            return pack(logarithm) * self._frobenius(x), logdet
        factor = torch.linalg.cholesky(unpack(x), upper=True)
        log_diagonal = factor.diagonal(dim1=-2, dim2=-1).log()
        rank = torch.arange(self.n, device=x.device)
        logdet = (rank * log_diagonal).sum(-1) - self.n * (self.n + 3) / 4 * math.log(2)
        return pack(factor.triu(1) + torch.diag_embed(log_diagonal)), logdet

    def unchart(self, coordinates: Tensor) -> Tensor:
        if self.chart_name == "log":
            return pack(_apply(torch.exp, coordinates / self._frobenius(coordinates)))
        entries = unpack(coordinates)
        factor = entries.triu(1) + torch.diag_embed(entries.diagonal(dim1=-2, dim2=-1).exp())
        return pack(factor.mT @ factor)

    def act(self, generator: Tensor, x: Tensor) -> Tensor:
        return congruence(torch.matrix_exp(generator.unflatten(-1, (self.n, self.n))), x)

    def _frobenius(self, like: Tensor) -> Tensor:
        return multiplicities(self.n, like).sqrt()

    @staticmethod
    def _at_identity(function: Callable[[Tensor], Tensor], x: Tensor, y: Tensor) -> Tensor:
        """X^1/2 f(X^-1/2 Y X^-1/2) X^1/2."""
        whiten = _apply(torch.rsqrt, x)
        return congruence(unpack(x) @ whiten, pack(_apply(function, congruence(whiten, y))))
