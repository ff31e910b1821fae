"""The brain's outline, cortex, nuclei and ventricles, in mm and roughly MNI coordinates."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from bids_odfglow.simulate.waves import Waves, like

# Ellipsoids of the right half, mirrored to the left: centre, then radii.
_LOBES = (
    ((0, -30, 20), (69, 72, 58)),
    ((8, 22, 16), (48, 48, 42)),
    ((12, -72, 6), (40, 33, 30)),
    ((44, -18, -14), (24, 44, 26)),
    ((20, -62, -35), (33, 27, 22)),
    ((0, -27, -26), (16, 15, 42)),
)
_VENTRICLES = (
    ((8, 12, 12), (6, 15, 8)),
    ((11, -14, 20), (8, 24, 4.5)),
    ((24, -42, 11), (6, 12, 9)),
    ((0, -12, 0), (2, 14, 8)),
    ((0, -44, -32), (6, 4, 9)),
)
_NUCLEI = (
    ((11, -19, 6), (8, 15, 9)),
    ((14, 11, 8), (5, 11, 10)),
    ((27, 1, 0), (6, 16, 10)),
    ((27, -20, -16), (8, 20, 7)),
)
OUTER_FLUID = 2.5
"""The mm of fluid around the brain."""


@dataclass(frozen=True, eq=False)
class Regions:
    """Sulci lie where `folds` is zero. Sizes are in mm; `ventricles` is added to their radii."""

    folds: Waves
    sulcus_depth: float = 16.0
    sulcus_width: float = 0.7
    cortex: float = 2.8
    ventricles: float = 0.0
    cortical_axons: float = 0.12
    """The share of the cortex that counts as white matter."""

    def shares(self, points: Tensor, blur: float) -> tuple[Tensor, Tensor, Tensor]:
        """Volume shares (points, 3) of white, grey and fluid, with borders `blur` mm wide.

        Also each point's distance under the cortex's surface, and the unit vector across the
        nearest sulcus.
        """

        def inside(distance: Tensor) -> Tensor:
            return (distance / blur + 0.5).clamp_(0, 1)

        below = depth(points)
        # Folds are read on the surface above a point, so that a sulcus runs straight inwards.
        surface = points + outward(points) * below[:, None].clamp(0, 25)
        across = self.folds.gradients(surface)[:, 0]
        sulcus = self.folds.values(surface)[:, 0].abs() / across.norm(dim=-1).clamp_min(0.12)
        x, y, z = points.unbind(-1)
        stem = 1.2 * _depth_in(points, _LOBES[-1:])[:, 0].add(3).clamp_min(0)
        sulcus = torch.hypot(sulcus, (below - self.sulcus_depth).clamp_min(0))
        # The hemispheres part everywhere but around the callosum and the stem.
        bridge = 60 * (1 - torch.hypot((y + 8) / 42, (z - 2) / 33))
        fissure = torch.hypot(x, bridge.clamp_min(0)) - 0.5
        pial = torch.minimum(below, torch.minimum(sulcus, fissure) - self.sulcus_width / 2) + stem

        head = inside(below + OUTER_FLUID)
        ventricle = inside(_depth_in(points, _VENTRICLES).amax(1) + self.ventricles)
        brain = inside(torch.minimum(pial, below)) * (1 - ventricle)
        nucleus = inside(_depth_in(points, _NUCLEI).amax(1))
        # Axons run on into grey matter, and more so into the nuclei than into the cortex.
        axons = self.cortical_axons + (1 - self.cortical_axons) * inside(pial - self.cortex)
        white = brain * axons * (1 - 0.72 * nucleus)
        return torch.stack([white, brain - white, head - brain], -1), pial, normalize(across)


def depth(points: Tensor) -> Tensor:
    """About how many mm points (points, 3) lie inside the brain's smooth outline."""
    return 3 * (_depth_in(points, _LOBES) / 3).logsumexp(1) - 1


def outward(points: Tensor) -> Tensor:
    """Unit vectors away from the brain's core, a line from front to back."""
    core = torch.zeros_like(points)
    core[:, 1] = 30 * torch.tanh((points[:, 1] + 18) / 45) - 18
    return normalize(points - core)


def _depth_in(points: Tensor, ellipsoids: object) -> Tensor:
    """(points, ellipsoids): each one's level function over its slope, which is a distance."""
    centres, radii = like(points, ellipsoids).permute(1, 2, 0)[..., None]
    x, y, z = points.T.contiguous()
    squares = ((torch.stack([x.abs(), y, z])[:, None] - centres) / radii).square_().add_(1e-9)
    level = squares.sum(0).sqrt_()
    return torch.rsqrt((squares / radii**2).sum(0)).mul_(level * (1 - level)).T
