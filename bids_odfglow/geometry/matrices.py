"""Batches of small matrices: packing, eigendecomposition, and functions of symmetric ones."""

import math
from collections.abc import Callable
from itertools import combinations, combinations_with_replacement
from typing import Any

import torch
from torch import Tensor


def _upper(n: int) -> list[tuple[int, int]]:
    return list(combinations_with_replacement(range(n), 2))


def pack(matrices: Tensor) -> Tensor:
    """The upper triangle, row by row: xx xy xz yy yz zz for (..., 3, 3)."""
    return torch.stack([matrices[..., i, j] for i, j in _upper(matrices.shape[-1])], -1)


def unpack(packed: Tensor) -> Tensor:
    """The symmetric matrices (..., n, n) that `pack` stored."""
    n = math.isqrt(2 * packed.shape[-1])
    entry = dict(zip(_upper(n), packed.unbind(-1), strict=True))
    entries = [entry[min(i, j), max(i, j)] for i in range(n) for j in range(n)]
    return torch.unflatten(torch.stack(entries, -1), -1, (n, n))


def multiplicities(n: int, like: Tensor) -> Tensor:
    """How often each packed entry stands in its matrix. Their roots make lengths Frobenius's."""
    return pack(2 - torch.eye(n, dtype=like.dtype, device=like.device))


def quadratic_forms(vectors: Tensor) -> Tensor:
    """For each vector u (..., n), the row whose product with a packed A is u' A u."""
    outer = pack(vectors[..., :, None] * vectors[..., None, :])
    return outer * multiplicities(vectors.shape[-1], vectors)


def congruence(transform: Tensor, packed: Tensor) -> Tensor:
    """A X A' for packed X: this rotates a tensor when A is a rotation."""
    return pack(transform @ unpack(packed) @ transform.mT)


def skew(generator: Tensor, n: int) -> Tensor:
    """The skew-symmetric matrices (..., n, n) with this upper triangle."""
    rows, columns = torch.triu_indices(n, n, 1, device=generator.device)
    upper = generator.new_zeros(*generator.shape[:-1], n, n)
    upper[..., rows, columns] = generator
    return upper - upper.mT


def rotation(generator: Tensor, n: int) -> Tensor:
    return torch.matrix_exp(skew(generator, n))


@torch.no_grad()
def eigh(matrices: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues (..., n), in no order, and eigenvectors as columns (..., n, n).

    Cyclic Jacobi rotations, each applied to the whole batch at once. For a brain's 3 x 3 matrices
    this is several times as fast as a LAPACK or cuSOLVER call, which takes them one by one.
    """
    n = matrices.shape[-1]
    a = {(i, j): matrices[..., i, j].contiguous() for i, j in _upper(n)}
    axes = torch.eye(n, dtype=matrices.dtype, device=matrices.device)
    vectors = list(axes.reshape(n, n, *[1] * (matrices.ndim - 2)))
    zero = torch.zeros_like(a[0, 0])
    precision = torch.finfo(matrices.dtype)
    # Convergence is quadratic, so double precision costs one more sweep.
    for _ in range(n + (1 if precision.bits <= 32 else 2)):
        for p, q in combinations(range(n), 2):
            gap, twice = a[q, q] - a[p, p], 2 * a[p, q]
            tan = twice / (gap + torch.hypot(gap, twice).clamp_min(precision.tiny).copysign(gap))
            # Angles below rounding would only breed denormal numbers, which CPUs handle slowly.
            tan = torch.nn.functional.hardshrink(tan, precision.eps**1.5)
            cos = (1 + tan * tan).rsqrt()
            sin, step = tan * cos, tan * a[p, q]
            a[p, p], a[q, q], a[p, q] = a[p, p] - step, a[q, q] + step, zero
            for r in sorted(set(range(n)) - {p, q}):
                rp, rq = (min(r, p), max(r, p)), (min(r, q), max(r, q))
                a[rp], a[rq] = _rotate(a[rp], a[rq], cos, sin)
            vectors[p], vectors[q] = _rotate(vectors[p], vectors[q], cos, sin)
    values = torch.stack([a[i, i] for i in range(n)], -1)
    return values, torch.stack([v.expand(n, *zero.shape) for v in vectors], -1).movedim(0, -2)


def _rotate(u: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return (cos * u).addcmul_(sin, v, value=-1), (sin * u).addcmul_(cos, v)


def recompose(values: Tensor, vectors: Tensor) -> Tensor:
    """V diag(values) V'."""
    columns = vectors.unbind(-1)
    terms = [
        (value[..., None] * column)[..., None] * column[..., None, :]
        for value, column in zip(values.unbind(-1), columns, strict=True)
    ]
    return sum(terms[1:], terms[0])


def spectral(function: Callable[[Tensor], Tensor], matrices: Tensor) -> tuple[Tensor, Tensor]:
    """V f(L) V' for symmetric matrices V L V', and f(L) itself, in no order.

    Unlike those of an eigendecomposition, the gradients stay finite at repeated eigenvalues.
    """
    result: tuple[Tensor, Tensor] = _Spectral.apply(matrices, function)  # type: ignore[no-untyped-call]
    return result


class _Spectral(torch.autograd.Function):
    """Differentiates by divided differences of f (the Daleckii-Krein formula)."""

    @staticmethod
    def forward(
        ctx: Any, matrices: Tensor, function: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        values, vectors = eigh(matrices)
        ctx.function = function
        ctx.save_for_backward(values, vectors)
        mapped = function(values)
        return recompose(mapped, vectors), mapped

    @staticmethod
    def backward(ctx: Any, d_matrices: Tensor, d_mapped: Tensor) -> tuple[Tensor, None]:
        values, vectors = ctx.saved_tensors
        with torch.enable_grad():
            values = values.detach().requires_grad_()
            mapped = ctx.function(values)
            (slope,) = torch.autograd.grad(mapped.sum(), values)
        gap = values[..., :, None] - values[..., None, :]
        rise = mapped[..., :, None] - mapped[..., None, :]
        resolution = torch.finfo(gap.dtype).eps ** (1 / 3)
        close = (gap.abs() <= resolution * values.abs()[..., None]) | (
            rise.abs() <= resolution * mapped.abs()[..., None]
        )
        mean_slope = (slope[..., :, None] + slope[..., None, :]) / 2
        quotient = torch.where(close, mean_slope, rise / gap)
        rotated = vectors.mT @ (d_matrices + d_matrices.mT) @ vectors / 2
        inner = quotient * rotated + torch.diag_embed(slope * d_mapped)
        return vectors @ inner @ vectors.mT, None
