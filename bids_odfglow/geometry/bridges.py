"""The weighted diffusion mean, and bridges to the diagonal (Sommer and Bronstein 2020).

Start a Brownian motion of variance T / w_i at each point x_i. Given that all meet, they meet at y
with a density proportional to the product of p_(T / w_i)(x_i, y). Its centre is the diffusion mean.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from bids_odfglow.errors import DataError
from bids_odfglow.geometry.frames import antithetic_noise
from bids_odfglow.geometry.heat import log_heat_kernel
from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.geometry.means import frechet_mean
from bids_odfglow.geometry.sphere import Sphere

MAX_SPHERE_SPREAD = 4.0
"""The most that dim T / w may be on a sphere. Beyond it, motions forget where they began."""

_TABLE_STEP = 0.125
_TABLE_LENGTH = 20
_TABLE_TIME = 0.1
"""Longer bridges stray to the antipode, where their weights are too noisy to differentiate."""


def diffusion_mean(
    manifold: Manifold,
    points: Tensor,
    weights: Tensor | None,
    time: float,
    *,
    samples: int = 256,
    steps: int = 16,
    generator: torch.Generator,
) -> Tensor:
    """The mean (..., size) of points (..., k, size) with positive weights (..., k), 1 by default.

    It is the importance-weighted mean of `samples` meeting points, which takes `samples` times
    the points' memory. On a sphere with equal weights every point has the same heat kernel, a
    function of distance alone. For short times, bridges then estimate that function once for the
    generator's seed, and the density's peak is found directly, for about two Frechet means.
    """
    weights = _checked(manifold, points, weights, time)
    if isinstance(manifold, Sphere) and weights.numel():
        least, most = (float(value) for value in weights.detach().aminmax())
        if least == most and time / least <= _TABLE_TIME and not weights.requires_grad:
            pulls = _pulls(manifold, time / least, samples, steps, generator.initial_seed())
            return _most_likely(manifold, points, weights, pulls.to(points))
    ends, log_weights = diagonal_bridges(
        manifold, points, weights, time, samples=samples, steps=steps, generator=generator
    )
    return frechet_mean(manifold, ends, log_weights.softmax(-1))


def diagonal_samples(
    manifold: Manifold,
    points: Tensor,
    weights: Tensor | None,
    time: float,
    *,
    samples: int = 256,
    steps: int = 16,
    generator: torch.Generator,
) -> Tensor:
    """Meeting points (..., samples, size): those of `diagonal_bridges`, resampled by weight."""
    ends, log_weights = diagonal_bridges(
        manifold, points, weights, time, samples=samples, steps=steps, generator=generator
    )
    chances = log_weights.detach().softmax(-1).reshape(-1, samples).to(generator.device)
    chosen = torch.multinomial(chances, samples, replacement=True, generator=generator)
    return ends.take_along_dim(chosen.to(ends.device).view(*log_weights.shape, 1), -2)


def diagonal_bridges(
    manifold: Manifold,
    points: Tensor,
    weights: Tensor | None,
    time: float,
    *,
    samples: int = 256,
    steps: int = 16,
    generator: torch.Generator,
) -> tuple[Tensor, Tensor]:
    """Meeting points (..., samples, size), and log weights (..., samples) up to a constant.

    Each step guides the motions towards their weighted mean, exactly as a flat bridge would in
    the tangent space there. A path's weight is its density as free motions over its density as
    guided ones, so curvature needs no formula.
    """
    weights = _checked(manifold, points, weights, time)
    mean = frechet_mean(manifold, points, weights)[..., None, :]
    weights, step = weights[..., None], time / steps
    shares = weights / weights.sum(-2, keepdim=True)
    shape = ((samples + 1) // 2, *mean.shape[:-2], points.shape[-2], manifold.dim)
    log_weights = points.new_zeros(samples, *mean.shape[:-2])

    def split(vectors: Tensor) -> tuple[Tensor, Tensor]:
        common = (shares * vectors).sum(-2, keepdim=True)
        return common, vectors - common

    def energy(vectors: Tensor) -> Tensor:
        return (weights * vectors.square()).sum((-2, -1)) / (2 * step)

    for left in range(steps, 0, -1):
        lag, offsets = split(manifold.components(mean, manifold.log(mean, points)))
        shift, jitter = split(antithetic_noise(shape, generator, points) * (step / weights).sqrt())
        # Paths that differ only in the common shift weigh nearly the same, so their noise cancels.
        shift, jitter = torch.cat([shift, -shift])[:samples], torch.cat([jitter, jitter])[:samples]
        moves = math.sqrt(1 - 1 / left) * jitter - offsets / left
        log_weights = log_weights - energy(moves)
        if left > 1:
            log_weights = log_weights + energy(jitter)
            carried = manifold.transport(mean, points, manifold.tangent(mean, shift + moves))
            points = manifold.exp(points, carried)
        mean = manifold.exp(mean, manifold.tangent(mean, lag + shift))
    return mean[..., 0, :].movedim(0, -2), log_weights.movedim(0, -1)


def _checked(manifold: Manifold, points: Tensor, weights: Tensor | None, time: float) -> Tensor:
    if not 0 < time < math.inf:
        raise DataError(f"the diffusion time must be positive, not {time:g}")
    weights = points.new_ones(points.shape[-2]) if weights is None else weights
    if not (weights > 0).all():
        raise DataError("a diffusion mean needs positive weights; leave out points that have none")
    if isinstance(manifold, Sphere) and (manifold.dim * time > MAX_SPHERE_SPREAD * weights).any():
        limit = MAX_SPHERE_SPREAD * float(weights.detach().min()) / manifold.dim
        raise DataError(f"the diffusion time must be at most {limit:.3g}, not {time:g}")
    return weights


@lru_cache
def _pulls(sphere: Sphere, time: float, samples: int, steps: int, seed: int) -> Tensor:
    """-d log p / dr over its flat value r / T, midway between the table's distances."""
    distances = _TABLE_STEP * torch.arange(_TABLE_LENGTH + 1, dtype=torch.float64)
    halves = pad(distances[:, None] / 2, (0, sphere.dim - 1))
    x, y = (Sphere(sphere.n, "log").unchart(half) for half in (halves, -halves))
    generator = torch.Generator().manual_seed(seed)
    log_p = log_heat_kernel(sphere, x, y, time, samples=samples, steps=steps, generator=generator)
    return (-2 * time * log_p.diff() / distances.square().diff()).clamp_min(1e-3)


def _most_likely(sphere: Sphere, points: Tensor, weights: Tensor, pulls: Tensor) -> Tensor:
    """The likelihood peaks where sum pull(r_i) Log(x_i) = 0: at a reweighted Frechet mean."""
    mean = frechet_mean(sphere, points, weights)
    precision = torch.finfo(points.dtype).eps
    for _ in range(50):
        cosines = torch.einsum("...s,...ks->...k", mean, points)
        distances = cosines.clamp(precision - 1, 1 - precision).acos()
        place = (distances / _TABLE_STEP - 0.5).clamp(0, len(pulls) - 1)
        below = place.nan_to_num().long().clamp_max(len(pulls) - 2)
        pull = torch.lerp(pulls[below], pulls[below + 1], place - below)
        before, mean = mean, frechet_mean(sphere, points, pull)
        if not ((mean - before).norm(dim=-1) > precision**0.6).any():
            break
    return mean
