"""Real, even, orthonormal spherical harmonics, in MRtrix3's order and signs."""

import math
from functools import cache

import torch
from torch import Tensor


def harmonic_count(order: int) -> int:
    """The number of even harmonics up to this order: 1, 6, 15, 28, 45, ..."""
    return (order + 1) * (order + 2) // 2


def harmonic_order(count: int) -> int:
    """The inverse of `harmonic_count`."""
    return (math.isqrt(8 * count + 1) - 3) // 2


def degrees_and_phases(order: int) -> tuple[Tensor, Tensor]:
    """l and m of each harmonic."""
    pairs = torch.tensor([(n, m) for n in range(0, order + 1, 2) for m in range(-n, n + 1)])
    return pairs[:, 0], pairs[:, 1]


def harmonics(directions: Tensor, order: int) -> Tensor:
    """The harmonics (..., count) at unit vectors (..., 3)."""
    x, y, z = directions.unbind(-1)
    values: dict[tuple[int, int], Tensor] = {}
    cosine, sine = torch.ones_like(x), torch.zeros_like(x)
    leading = 1 / math.sqrt(4 * math.pi)
    for m in range(order + 1):
        # Normalised Legendre functions over sin^m; (x + iy)^m brings that factor back.
        before, legendre = torch.zeros_like(z), torch.full_like(z, leading)
        for n in range(m, order + 1):
            if n % 2 == 0 and m == 0:
                values[n, 0] = legendre
            elif n % 2 == 0:
                values[n, m] = math.sqrt(2) * legendre * cosine
                values[n, -m] = math.sqrt(2) * legendre * sine
            following = (z * legendre - _ladder(n, m) * before) / _ladder(n + 1, m)
            before, legendre = legendre, following
        cosine, sine = x * cosine - y * sine, x * sine + y * cosine
        leading *= -math.sqrt((2 * m + 3) / (2 * m + 2))
    return torch.stack([values[key] for key in sorted(values)], -1)


def _ladder(n: int, m: int) -> float:
    return math.sqrt(abs((n * n - m * m) / (4 * n * n - 1)))


def spiral_directions(count: int) -> Tensor:
    """Unit vectors (count, 3) spread evenly over the upper hemisphere, in float64."""
    index = torch.arange(count, dtype=torch.float64)
    z = (index + 0.5) / count
    azimuth, radius = index * math.pi * (3 - math.sqrt(5)), (1 - z * z).sqrt()
    return torch.stack([radius * azimuth.cos(), radius * azimuth.sin(), z], -1)


def rotate_harmonics(coefficients: Tensor, rotations: Tensor) -> Tensor:
    """The coefficients (..., count) of u -> f(R' u): a peak at u moves to R u.

    R is one orthogonal matrix, or one for each function (..., 3, 3). It may mirror.
    """
    if rotations.ndim == 2:
        identity = torch.eye(coefficients.shape[-1], dtype=torch.float64, device=rotations.device)
        return coefficients @ _by_euler_angles(identity, rotations.double()).to(coefficients)
    return _by_euler_angles(coefficients, rotations.to(coefficients))


def _by_euler_angles(coefficients: Tensor, rotations: Tensor) -> Tensor:
    """R = Rz(alpha) Ry(beta) Rz(gamma), where a rotation about z only mixes m with -m."""
    x, y, z = rotations.unbind(-2)
    # Even functions cannot tell R from -R, so a mirroring R is replaced by a proper one.
    handedness = (torch.linalg.cross(x, y) * z).sum(-1, keepdim=True).sign()
    x, y, z = x * handedness, y * handedness, z * handedness
    alpha = torch.atan2(y[..., 2:], x[..., 2:])
    # Reading the other angles from Rz(-alpha) R keeps them right where alpha is arbitrary.
    x, y = alpha.cos() * x + alpha.sin() * y, alpha.cos() * y - alpha.sin() * x
    beta, gamma = torch.atan2(x[..., 2:], z[..., 2:]), torch.atan2(y[..., :1], y[..., 1:2])
    swap = _swap_y_and_z(harmonic_order(coefficients.shape[-1])).to(coefficients)
    tilted = _rotate_about_z(_rotate_about_z(coefficients, gamma) @ swap, -beta) @ swap
    return _rotate_about_z(tilted, alpha)


def _rotate_about_z(coefficients: Tensor, angle: Tensor) -> Tensor:
    phase = degrees_and_phases(harmonic_order(coefficients.shape[-1]))[1].to(angle.device)
    opposite = torch.arange(len(phase), device=angle.device) - 2 * phase
    angles = phase * angle
    return coefficients * angles.cos() - coefficients[..., opposite] * angles.sin()


@cache
def _swap_y_and_z(order: int) -> Tensor:
    directions = spiral_directions(4 * harmonic_count(order))
    swapped = harmonics(directions[:, [0, 2, 1]], order)
    matrix: Tensor = torch.linalg.pinv(harmonics(directions, order)) @ swapped
    return matrix.T
