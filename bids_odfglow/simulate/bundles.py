"""Fibre bundles: circular arcs whose elliptic sections swell and shrink along them."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.simulate.waves import like, unit_vectors

# Start, middle and end (x y z, mm); half thickness in the arc's plane, then half width across it,
# at those three (mm); density; dispersion (degrees).
_PAIRED = """
superior-longitudinal  -32  30  20  -29 -16  32  -32 -68  26  12 15 13  11 14 12   3  14
corticospinal           -4 -30 -62  -21 -16   6  -22 -18  74   6  6 16   7 14 46   5  11
cingulum                -8  32  12   -9  -8  36   -9 -50  18   4  4  5   4  4  5  14  12
arcuate                -42   5  24  -38 -45  22  -50 -35  -8   9  6 10   8  5  9   4  14
fronto-occipital       -24  54   0  -35 -12  -7  -28 -90   2  10  4  8  13  7 15   5  13
inferior-longitudinal  -40  10 -30  -43 -38  -9  -30 -85  -2   9  7  9   9  7  9   4  14
uncinate               -20  42 -10  -32   2 -10  -38  10 -32   8  4  7   9  4  7   5  14
anterior-thalamic       -9 -15   6  -20  14   8  -25  58  14   4  4 11   6  9 22   5  13
optic-radiation        -18 -26   0  -33 -55   5  -16 -94   4   4  4  8   4 12 13   8  11
posterior-corona       -18 -22   0  -27 -42  28  -20 -66  58   4  6 13   6 11 20   3  14
aslant                 -52  16  10  -26  12  32  -10  10  64  10  7 10  13 10 14   2  16
vertical-occipital     -36 -74 -14  -37 -72  10  -24 -78  38   6  5  8  12 10 12   2  16
fornix                  -2   0  -2   -3 -18  15  -22 -34   2   3  3  3   3  3  4  14  12
"""
_COMMISSURAL = """
callosal-body          -34 -10  66    0 -10  28   34 -10  66  11  5 11  46 30 46   9  10
lateral-callosal       -62 -12  34    0 -12  27   62 -12  34  15  5 15  42 28 42   2  14
forceps-minor          -20  60   6    0  25   9   20  60   6   9  6  9  17 12 17  14   9
forceps-major          -24 -90  12    0 -39  17   24 -90  12   8  7  8  14 10 14  14   9
cerebellar-peduncle    -32 -66 -36    0 -20 -32   32 -66 -36  13  6 13  13 11 13   6  13
"""


@dataclass(frozen=True, eq=False)
class Bundles:
    """One row a bundle.

    `points` (bundles, 3, 3) are an arc's start, middle and end, and `sizes` (bundles, 2, 3) its
    half thickness and half width there, in mm. `density` weighs it against other fibres in the
    same place, `dispersion` is its fibres' spread along each axis in radians, and `packing` is
    added to the share of water that is inside axons.
    """

    points: Floats
    sizes: Floats
    density: Floats
    dispersion: Floats
    packing: Floats

    def __add__(self, other: Self) -> Self:
        names = [field.name for field in fields(self)]
        return type(self)(*(np.concatenate([getattr(self, n), getattr(other, n)]) for n in names))

    def __len__(self) -> int:
        return len(self.points)

    def presence(self, points: Tensor, blur: float) -> Tensor:
        """How far, from 0 to 1, points (points, 3) lie in each bundle: (points, bundles)."""
        frames, arcs = (like(points, part) for part in self._arcs())
        local = torch.addmm(
            frames[..., 3].T.flatten(), points, frames[..., :3].permute(2, 1, 0).flatten(1)
        )
        x, y, side = local.chunk(3, 1)
        along, out, sizes = _section(x, y, arcs)
        level = torch.hypot(out.div_(sizes[0]), side / sizes[1])
        border = (1 - level).mul_(torch.minimum(*sizes)).div_(blur).add_(0.5).clamp_(0, 1)
        ends = (1.1 - along.abs_()).mul_(4).clamp_(0, 1)
        # A bundle is densest along its core.
        return border.mul_(ends).mul_(level.square_().mul_(-0.6).add_(1).clamp_min_(0.2))

    def directions(self, points: Tensor, which: Tensor) -> Tensor:
        """Unit vectors (points, k, 3) along the bundles `which` (points, k).

        A fibre keeps its relative place in the section, so fibres fan where the section grows.
        """
        frames, arcs = (like(points, part) for part in self._arcs())
        frames, arcs = frames[which], arcs[:, which]
        axes = frames[..., :3]
        x, y, side = ((axes * points[:, None, None]).sum(-1) + frames[..., 3]).unbind(-1)
        along, out, _ = _section(x, y, arcs)
        radius = torch.hypot(x, y).clamp_min(1e-3)
        per_mm = 1 / (arcs[2] * radius)
        fan_out, fan_side = (
            offset * (slope + 2 * bend * along) * per_mm
            for offset, (_, slope, bend) in ((out, arcs[3:6]), (side, arcs[6:]))
        )
        local = torch.stack([(fan_out * x - y) / radius, (fan_out * y + x) / radius, fan_side], -1)
        return normalize((local[..., None] * axes).sum(-2), dim=-1)

    def _arcs(self) -> tuple[Floats, Floats]:
        """Maps (bundles, 3, 4) to each circle's own axes, and its parameters (9, bundles).

        They are the radius, the arc's middle and half angle, and a quadratic for each log size.
        """
        start, middle, end = self.points.transpose(1, 0, 2)
        a, b = start - middle, end - middle
        normal = np.cross(b, a)
        offset = np.cross(_square(b) * a - _square(a) * b, normal) / (2 * _square(normal))
        centre, radius = middle + offset, np.sqrt(_square(offset))
        normal = normal / np.sqrt(_square(normal))
        axes = np.stack([-offset / radius, np.cross(normal, -offset / radius), normal], 1)
        frames = np.concatenate([axes, -axes @ centre[..., None]], -1)
        x, y, _ = (axes @ (self.points - centre[:, None]).transpose(0, 2, 1)).transpose(1, 2, 0)
        first, _, last = np.arctan2(y, x)
        before, at, after = np.log(self.sizes).transpose(2, 1, 0)
        growth = np.stack([at, (after - before) / 2, (after + before) / 2 - at], 1)
        spans = [radius[:, 0], (last + first) / 2, (last - first) / 2]
        return frames, np.concatenate([spans, *growth])


def _section(x: Tensor, y: Tensor, arcs: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The place along an arc (-1 to 1), the offset outwards from it, and its two sizes there."""
    radius, middle, half_angle = arcs[:3]
    along = torch.atan2(y, x).sub_(middle).div_(half_angle).clamp_(-1.2, 1.2)
    logs = (arcs[3:6], arcs[6:])
    sizes = [(along * bend).add_(slope).mul_(along).add_(at).exp_() for at, slope, bend in logs]
    return along, torch.hypot(x, y).sub_(radius), sizes


def _square(vectors: Floats) -> Floats:
    return np.asarray((vectors**2).sum(-1, keepdims=True))


def named_bundles() -> Bundles:
    """The large tracts of a human brain. The first is the left superior longitudinal fasciculus."""
    left, commissural = (
        np.loadtxt(table.splitlines(), usecols=range(1, 18)) for table in (_PAIRED, _COMMISSURAL)
    )
    right = left.copy()
    right[:, :9:3] *= -1
    rows = np.concatenate([left, right, commissural])
    points, sizes = rows[:, :9].reshape(-1, 3, 3), rows[:, 9:15].reshape(-1, 2, 3)
    density, degrees = rows[:, 15:].T
    return Bundles(points, sizes, density, np.radians(degrees), 0.05 * np.log(density))


def random_bundles(random: np.random.Generator, count: int, size: float = 7.0) -> Bundles:
    """Cords, sheets and fans about `size` mm in half width, anywhere and in any direction."""
    middle = unit_vectors(random, count) * random.random((count, 1)) ** (1 / 3)
    middle = middle * (60, 80, 55) + (0, -18, 12)
    along = unit_vectors(random, count)
    bend = np.cross(along, unit_vectors(random, count))
    bend /= np.sqrt(_square(bend))
    length = random.uniform(20, 65, (count, 1))
    turn = np.exp(random.uniform(np.log(0.15), np.log(2.2), (count, 1)))
    ahead, aside = (
        length / turn * part for part in (np.sin(turn) * along, (1 - np.cos(turn)) * bend)
    )
    points = np.stack([middle - ahead + aside, middle, middle + ahead + aside], 1)
    sizes = (
        size * random.lognormal(0, 0.6, (count, 2, 1)) * random.lognormal(0, 0.35, (count, 2, 3))
    )
    sizes[:, 0] = np.minimum(sizes[:, 0], 0.7 * length / turn)
    density = random.lognormal(1.0, 0.8, count)
    dispersion = np.radians(13) * random.lognormal(0, 0.25, count)
    packing = 0.05 * np.log(density) + random.normal(0, 0.03, count)
    return Bundles(points, sizes.clip(1.2, 40), density, dispersion, packing)
