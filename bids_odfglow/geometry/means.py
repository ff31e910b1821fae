"""The weighted Frechet mean: the point x that minimises sum w d(x, p)^2."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from bids_odfglow.geometry.flat import Euclidean, PositiveReals
from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.geometry.matrices import congruence, pack, spectral, unpack
from bids_odfglow.geometry.product import Product
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere

_Step = Callable[[Manifold, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]


def frechet_mean(
    manifold: Manifold,
    points: Tensor,
    weights: Tensor | None = None,
    *,
    iterations: int = 50,
    tolerance: float | None = None,
) -> Tensor:
    """The mean (..., size) of points (..., k, size) with weights (..., k), equal by default.

    Leading axes broadcast. Weights are not negative, and need not sum to 1. On a sphere the mean
    is unique if the points lie in one open hemisphere. Iteration ends when every
    |sum w Log_x(p)| is below `tolerance`, by default near the points' precision, and gradients
    flow through the steps.
    """
    weights = points.new_ones(points.shape[-2]) if weights is None else weights
    weights = weights / weights.sum(-1, keepdim=True)
    if isinstance(manifold, Product):
        parts = points.split([factor.size for factor in manifold.factors], -1)
        means = [
            frechet_mean(factor, part, weights, iterations=iterations, tolerance=tolerance)
            for factor, part in zip(manifold.factors, parts, strict=True)
        ]
        return torch.cat(means, -1)

    step: _Step
    if isinstance(manifold, Sphere):
        mean, step = normalize(_combine(weights, points), dim=-1), _sphere_step
    elif isinstance(manifold, SPD):
        mean, step = _combine(weights, points), _spd_step
    else:
        mean, step = manifold.unchart(_combine(weights, manifold.chart(points)[0])), _gradient_step
    if isinstance(manifold, Euclidean | PositiveReals):
        return mean
    tolerance = torch.finfo(points.dtype).eps ** 0.75 if tolerance is None else tolerance
    for _ in range(iterations):
        mean, residual = step(manifold, mean, points, weights)
        if not (residual > tolerance).any():
            break
    return mean


def _combine(weights: Tensor, vectors: Tensor) -> Tensor:
    return torch.einsum("...k,...ks->...s", weights, vectors)


def _sphere_step(
    _: Manifold, mean: Tensor, points: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Log_x(p) = (p - x cos t) t / sin t, so a step needs only dot products and a weighted sum."""
    cosine = torch.einsum("...s,...ks->...k", mean, points)
    limit = 1 - torch.finfo(cosine.dtype).eps
    angle = cosine.clamp(-limit, limit).acos()
    pulled = _combine(weights * angle / angle.sin(), points)
    along = (pulled * mean).sum(-1, keepdim=True)
    gradient = pulled - along * mean
    # The Hessian lies between `along` and 1, so this is nearly Newton's step and cannot diverge.
    moved = normalize(mean + gradient / along.clamp_min(2 / 3), dim=-1)
    return moved, gradient.detach().norm(dim=-1)


def _gradient_step(
    manifold: Manifold, mean: Tensor, points: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    base = mean[..., None, :]
    logs = manifold.components(base, manifold.log(base, points))
    step, residual = _damped(_combine(weights, logs), weights, logs)
    return manifold.exp(mean, manifold.tangent(mean, step)), residual


def _spd_step(
    manifold: Manifold, mean: Tensor, points: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """The same step at the identity, to which one matrix product moves a mean's points."""
    whiten = spectral(torch.rsqrt, unpack(mean))[0]
    to_identity = congruence(whiten[..., None, :, :], torch.eye(manifold.size).to(mean))
    logs, eigenvalues = spectral(torch.log, unpack(points @ to_identity))
    # Scaling is a flat direction, so one full step along it undoes the linear mean's swelling.
    log_scales = eigenvalues.mean(-1, keepdim=True)
    scaling = _combine(weights, log_scales) * torch.eye(whiten.shape[-1]).to(mean).flatten()
    gradient = _combine(weights, logs.flatten(-2)) - scaling
    step, residual = _damped(gradient, weights, eigenvalues - log_scales)
    moved = spectral(torch.exp, (step + scaling).view_as(whiten))[0]
    return congruence(unpack(mean) @ whiten, pack(moved)), residual


def _damped(gradient: Tensor, weights: Tensor, logs: Tensor) -> tuple[Tensor, Tensor]:
    """A step that is safe down to SPD's least curvature, -1/2, and the gradient that it may leave.

    There the Hessian lies between 1 and sum w r coth r, with r = |log| / sqrt 2.
    """
    reach = (logs.detach().norm(dim=-1) / math.sqrt(2)).clamp_min(1e-6)
    steepest = (weights.detach() * reach / reach.tanh()).sum(-1, keepdim=True)
    length = 2 / (1 + steepest)
    return length * gradient, ((1 - length) * gradient.detach()).norm(dim=-1)
