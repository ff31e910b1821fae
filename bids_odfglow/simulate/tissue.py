"""An anatomy drawn on a grid: what each voxel holds, before any scan of it."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.geometry.harmonics import degrees_and_phases, harmonics
from bids_odfglow.simulate.anatomy import CENTRE, Anatomy, Change, Microstructure
from bids_odfglow.simulate.fibres import extent, fibres_at
from bids_odfglow.simulate.regions import OUTER_FLUID, depth
from bids_odfglow.simulate.waves import like

Shape = tuple[int, int, int]

FIBRE_ORDER = 10
FIELD_OF_VIEW = (168.0, 204.0, 168.0)

# Four points whose mean and covariance are those of a voxel, but for what their blur adds.
_SAMPLES = 0.25 * np.array([(1, 1, 1), (1, -1, -1), (-1, 1, -1), (-1, -1, 1)])


@dataclass(frozen=True, eq=False)
class Tissue:
    """The voxels of `head` (x, y, z), one a row, in the order of `image[head]`.

    `shares` (voxels, 4) are the volumes of white matter, grey matter, fluid and lesion. `fibres`
    (voxels, 66) are the harmonics, in scanner axes, of the fibres' distribution, which integrates
    to the share of white matter. `axon_share` and the receive field `gain` are (voxels,).
    """

    head: Tensor
    shares: Tensor
    fibres: Tensor
    axon_share: Tensor
    gain: Tensor
    microstructure: Microstructure

    def image(self, rows: Tensor) -> Tensor:
        """Rows (voxels, ...) on the grid (x, y, z, ...), with zeros around the head."""
        image = rows.new_zeros(*self.head.shape, *rows.shape[1:])
        image[self.head] = rows
        return image

    @property
    def brain(self) -> Tensor:
        """The voxels (x, y, z) that lie mostly in the brain or its fluid."""
        return self.image(self.shares.sum(1) > 0.5)

    @property
    def white_matter(self) -> Tensor:
        return self.image(self.shares[:, 0] > 0.5)


def centred_grid(
    voxel_size: float, shape: Shape | None = None, centre: tuple[float, float, float] = CENTRE
) -> tuple[Shape, Floats]:
    """The shape and RAS affine of a window about `centre`; by default, of the whole brain."""
    x, y, z = shape or (round(length / voxel_size) for length in FIELD_OF_VIEW)
    affine = np.diag([voxel_size, voxel_size, voxel_size, 1.0])
    affine[:3, 3] = centre - voxel_size * (np.array([x, y, z]) - 1) / 2
    return (x, y, z), affine


def draw_tissue(
    anatomy: Anatomy, shape: Shape, affine: Floats, device: torch.device | str = "cpu"
) -> Tissue:
    """Average the anatomy over each voxel of a grid."""
    centres = voxel_centres(shape, affine, device)
    voxel_size = float(np.linalg.norm(affine[:3, :3], axis=0).mean())
    block = 2**17 if centres.is_cuda else 2**10
    depths = torch.cat([depth(anatomy.to_common(part)) for part in centres.split(8 * block)])
    head = depths > -OUTER_FLUID - voxel_size * 0.75
    centres, offsets = centres[head], like(centres, _SAMPLES @ affine[:3, :3].T)
    parts = [
        _average(anatomy, part[:, None] + offsets, voxel_size / 2) for part in centres.split(block)
    ]
    shares, fibres, axon_share = (torch.cat(part) for part in zip(*parts, strict=True))
    gain = anatomy.bias.values(centres)[:, 0].exp()
    return Tissue(head.view(shape), shares, fibres, axon_share, gain, anatomy.microstructure)


def change_mask(
    anatomy: Anatomy,
    change: Change,
    shape: Shape,
    affine: Floats,
    device: torch.device | str = "cpu",
) -> Tensor:
    """The voxels (x, y, z) whose centres lie in a change's ball, planted or not."""
    return (change.depth(anatomy.to_common(voxel_centres(shape, affine, device))) > 0).view(shape)


def voxel_centres(shape: Shape, affine: Floats, device: torch.device | str = "cpu") -> Tensor:
    """Scanner coordinates (x * y * z, 3) in mm."""
    indices = torch.cartesian_prod(*(torch.arange(n, device=device).float() for n in shape))
    return indices @ like(indices, affine[:3, :3].T) + like(indices, affine[:3, 3])


def _average(anatomy: Anatomy, samples: Tensor, blur: float) -> tuple[Tensor, Tensor, Tensor]:
    """`shares`, `fibres` and `axon_share` of voxels, from points (voxels, samples, 3) in them."""
    voxels, count = samples.shape[:2]
    points = samples.flatten(0, 1)
    common = anatomy.to_common(points)
    shares, pial, across = anatomy.regions.shares(common, blur)
    shares = torch.nn.functional.pad(shares, (0, 1))
    for change in anatomy.changes:
        if change.kind == "lesion":
            lost = shares[:, 0] * change.size * extent(change, common, blur)
            shares[:, 0] -= lost
            shares[:, 3] += lost
    fibres = fibres_at(anatomy, common, pial, across, blur)
    white = shares[:, :1]
    populations = count * fibres.shares.shape[1]
    distribution = _dispersed(
        (white * fibres.shares / count).view(voxels, populations),
        anatomy.to_scanner_axes(points, fibres.directions).reshape(voxels, populations, 3),
        fibres.dispersions.view(voxels, populations),
    )
    weights = white.view(voxels, count) + 1e-6
    axon_share = (weights * fibres.axon_share.view(voxels, count)).sum(1) / weights.sum(1)
    return shares.view(voxels, count, 4).mean(1), distribution, axon_share


def _dispersed(shares: Tensor, directions: Tensor, dispersions: Tensor) -> Tensor:
    """Harmonics of a sum of spherical Gaussians: degree l decays by exp(-l (l + 1) sigma^2 / 2)."""
    degrees = degrees_and_phases(FIBRE_ORDER)[0].unique().tolist()
    by_degree = harmonics(directions, FIBRE_ORDER).split([2 * n + 1 for n in degrees], -1)
    variances = dispersions.square()
    return torch.cat(
        [
            (values * (shares * (-n * (n + 1) / 2 * variances).exp())[..., None]).sum(1)
            for n, values in zip(degrees, by_degree, strict=True)
        ],
        1,
    )
