"""The heat kernel, estimated from Brownian bridges to a point."""

import math

import torch
from torch import Tensor

from bids_odfglow.geometry.flat import Euclidean, PositiveReals
from bids_odfglow.geometry.frames import antithetic_noise
from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.geometry.matrices import multiplicities, spectral, unpack
from bids_odfglow.geometry.product import Product
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere, sinc


def log_heat_kernel(
    manifold: Manifold,
    x: Tensor,
    y: Tensor,
    time: float,
    *,
    samples: int = 1024,
    steps: int = 64,
    generator: torch.Generator,
) -> Tensor:
    """log p_T(x, y), of shape (...): the density at y of Brownian motion from x after `time`.

    p_T(x, y) = (2 pi T)^(-dim / 2) exp(-d(x, y)^2 / 2T) E[weight].
    """
    _, log_weights = guided_bridges(
        manifold, x, y, time, samples=samples, steps=steps, generator=generator
    )
    flat = manifold.distance(x, y).square() / time + manifold.dim * math.log(2 * math.pi * time)
    return log_weights.logsumexp(-1) - math.log(samples) - flat / 2


def guided_bridges(
    manifold: Manifold,
    x: Tensor,
    y: Tensor,
    time: float,
    *,
    samples: int,
    steps: int,
    generator: torch.Generator,
) -> tuple[list[Tensor], Tensor]:
    """Paths from x to y, as steps + 1 arrays (..., samples, size), and log weights (..., samples).

    Brownian motion gains the drift Log_X(y) / (T - t), and the log weight is the integral of
    r / (T - t) d/dr log Theta^(-1/2). All pairs of points share their noise, so that estimates
    vary smoothly from one to the next.
    """
    x, y = torch.broadcast_tensors(x[..., None, :], y[..., None, :])
    path = [x.expand(*x.shape[:-2], samples, -1)]
    log_weights = x.new_zeros(path[0].shape[:-1])
    # Growth has a pole at a sphere's antipode, which a step cannot resolve within half its length.
    floor = -manifold.dim * math.pi / math.sqrt(time / steps)
    for left in range(steps, 0, -1):
        here = path[-1]
        towards = manifold.log(here, y)
        # The trapezoid rule, with the last value standing in for that at T.
        share = 1 - (left == steps) / 2 + (left == 1) / 2
        growth = volume_growth(manifold, here, towards).clamp_min(floor)
        log_weights = log_weights - share * growth / (2 * left)
        # This variance makes each step exact in flat space, and the last one land on y.
        spread = math.sqrt(time / steps * (1 - 1 / left))
        noise = spread * antithetic_noise((samples, manifold.dim), generator, x)
        path.append(manifold.exp(here, towards / left + manifold.tangent(here, noise)))
    return path, log_weights


def volume_growth(manifold: Manifold, x: Tensor, v: Tensor) -> Tensor:
    """r d/dr log Theta (...), where Theta is the volume density of exp at v, and r = |v|."""
    match manifold:
        case Euclidean() | PositiveReals():
            return v.new_zeros(v.shape[:-1])
        case Sphere():
            # Theta = (sin r / r)^(n - 1).
            length: Tensor = v.norm(dim=-1)
            return (manifold.n - 1) * (length.cos() / sinc(length) - 1)
        case SPD():
            # Theta is the product of sinh(s) / s over half the gaps s between v's eigenvalues.
            frobenius = multiplicities(manifold.n, v).sqrt()
            values = spectral(torch.exp, unpack(manifold.components(x, v) / frobenius))[1].log()
            gaps = (values[..., None] - values[..., None, :]).abs().clamp_min(1e-6) / 2
            return (gaps / gaps.tanh() - 1).sum((-2, -1)) / 2
        case Product():
            sizes = [factor.size for factor in manifold.factors]
            parts = zip(manifold.factors, x.split(sizes, -1), v.split(sizes, -1), strict=True)
            return torch.stack([volume_growth(*part) for part in parts]).sum(0)
    raise TypeError(f"the volume density of {manifold} is unknown")
