"""ODFs as glyphs, in a region where fibres cross (figure 6a of Zhen et al.)."""

import math
from dataclasses import dataclass
from typing import Self

import torch
from scipy import ndimage
from torch import Tensor

from bids_odfglow.geometry.harmonics import harmonic_order, harmonics
from bids_odfglow.geometry.matrices import eigh, unpack
from bids_odfglow.geometry.symmetries import voxel_axes
from bids_odfglow.reports.slices import AXIAL, CORONAL, Cut, Slicer, plane

PIXELS = 40
"""A glyph's width."""

_SIDE = 9
_SLICES = 7
_AZIMUTHS = 96
_TILTS = 32
_FULL_SIZE_CONTRAST = 0.6
_MOST_SEARCHED = 100_000


@dataclass(frozen=True, eq=False)
class Region:
    """A few neighbouring slices of a square of voxels."""

    slicer: Slicer
    cuts: tuple[Cut, ...]
    inside: Tensor
    """Which voxels of the slicer's grid it holds."""

    @classmethod
    def crossing(cls, slicer: Slicer, tensors: Tensor, white: Tensor) -> Self:
        """Where tensors (voxels, 6) are most like discs in the slice, as crossings make them.

        No ODF has a say, so the choice cannot flatter the generated ones.
        """
        rows, shape = slicer.rows, slicer.rows.shape
        axis = CORONAL if shape[AXIAL] >= _SIDE else AXIAL
        searched = white.nonzero()[:: int(white.sum()) // _MOST_SEARCHED + 1, 0]
        values, vectors = eigh(unpack(tensors[searched]))
        values, order = values.sort(-1)
        normal = torch.from_numpy(voxel_axes(slicer.affine)[:, axis]).float()
        facing = (normal @ vectors).take_along_dim(order[:, :1], -1)[:, 0].square()
        scores = torch.zeros(len(tensors))
        # Noise makes discs too, so any white matter counts for a little and no disc for much.
        planarity = (values[:, 1] - values[:, 0]) / values.sum(-1)
        scores[searched] = 0.02 + facing * planarity.nan_to_num().clamp(0, 0.2)
        sizes = [_SLICES if each == axis else _SIDE for each in range(3)]
        field = (scores[rows] * (rows >= 0)).numpy()
        totals = torch.from_numpy(ndimage.uniform_filter(field, sizes, mode="constant"))
        # The upper half has the centrum semiovale, and less noise than the brainstem.
        voxels = (rows >= 0).nonzero()
        voxels = voxels[voxels[:, AXIAL] >= voxels[:, AXIAL].median()]
        centre = voxels[totals[voxels.unbind(1)].argmax()].tolist()
        starts = [
            max(0, min(middle - size // 2, length - size))
            for middle, size, length in zip(centre, sizes, shape, strict=True)
        ]
        box = tuple(slice(start, start + size) for start, size in zip(starts, sizes, strict=True))
        inside = torch.zeros(shape, dtype=torch.bool)
        inside[box] = True
        return cls(slicer, tuple((axis, index) for index in range(shape[axis])[box[axis]]), inside)

    def rows(self, cut: Cut) -> Tensor:
        """The mask's rows (height, width) in one slice, as it is seen; -1 outside the mask."""
        inside = plane(self.inside, cut)
        return plane(self.slicer.rows, cut)[inside].view(int(inside.any(1).sum()), -1)

    @property
    def view(self) -> Tensor:
        """The picture's right, its up and the way to the viewer: rows (3, 3) in scanner axes."""
        axes = torch.from_numpy(voxel_axes(self.slicer.affine)).T.float()
        right, up = (axes[axis] for axis in range(3) if axis != self.cuts[0][0])
        return torch.stack([right, up, torch.linalg.cross(right, up)])


def draw_glyphs(odfs: Tensor, view: Tensor) -> Tensor:
    """Colours (..., PIXELS, PIXELS, 3) of ODFs (..., count), on black.

    A glyph is the surface r(u) u, where r is the ODF less its minimum. It is seen along `view[2]`:
    a pixel at distance d from its centre shows the first tilt t from there with r sin t >= d.
    """
    azimuth = torch.arange(_AZIMUTHS) * (2 * math.pi / _AZIMUTHS)
    tilt = (torch.arange(_TILTS) + 0.5) * (math.pi / _TILTS)
    across = azimuth.cos()[:, None, None] * view[0] + azimuth.sin()[:, None, None] * view[1]
    directions = across * tilt.sin()[:, None] + view[2] * tilt.cos()[:, None]
    basis = harmonics(directions.flatten(0, 1), harmonic_order(odfs.shape[-1]))
    values = (odfs.reshape(-1, odfs.shape[-1]) @ basis.T).clamp_min_(0)
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    # A nearly uniform ODF stays small, or its noise would look like fibres.
    radii = values.sub_(low).div_(torch.maximum(high - low, _FULL_SIZE_CONTRAST * high) + 1e-12)
    reach = radii.view(-1, _AZIMUTHS, _TILTS) * (tilt.sin() * (PIXELS / 2 - 1))
    reach = reach.permute(2, 0, 1).contiguous()
    for step in range(1, _TILTS):
        torch.maximum(reach[step], reach[step - 1], out=reach[step])

    offsets = torch.arange(PIXELS) - (PIXELS - 1) / 2
    x, y = offsets.repeat(PIXELS), -offsets.repeat_interleave(PIXELS)
    spoke = (torch.atan2(y, x) * (_AZIMUTHS / (2 * math.pi))).round().long() % _AZIMUTHS
    distance, edge = torch.hypot(x, y), reach[-1][:, spoke]
    cover = (edge - distance + 0.5).clamp(0, 1)
    glyph, pixel = cover.nonzero(as_tuple=True)
    spoke, distance = spoke[pixel], torch.minimum(distance[pixel], edge[glyph, pixel])
    line, first = glyph * _AZIMUTHS + spoke, torch.zeros_like(pixel)
    # Bisection, over the 32 tilts.
    for step in (16, 8, 4, 2, 1):
        first += step * (reach.flatten(1)[first + step - 1, line] < distance)
    seen = spoke * _TILTS + first
    hues = directions.flatten(0, 1).abs()
    hues = 0.15 + 0.85 * hues / hues.amax(-1, keepdim=True)
    light = cover[glyph, pixel] * (0.35 + 0.65 * radii[glyph, seen])
    colours = torch.zeros(*cover.shape, 3)
    colours[glyph, pixel] = hues[seen] * light[:, None]
    return colours.view(*odfs.shape[:-1], PIXELS, PIXELS, 3)


def tiled(glyphs: Tensor) -> Tensor:
    """Glyphs (height, width, PIXELS, PIXELS, 3) as one picture."""
    return glyphs.transpose(1, 2).flatten(2, 3).flatten(0, 1)
