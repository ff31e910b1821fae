"""Slices through a brain as pictures. The brain's left is always on the picture's left."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from matplotlib import colormaps
from matplotlib.colors import to_hex
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.diffusion.storage import Reordering

SAGITTAL, CORONAL, AXIAL = range(3)

Cut = tuple[int, int]
"""The axis that a slice is normal to, and its index along it."""


@dataclass(frozen=True)
class Picture:
    source: str
    """A PNG, as a data URI."""
    columns: int
    rows: int
    aspect: float
    """Width over height, in millimetres."""
    sides: str = "LR"
    caption: str = ""
    outline: str = ""
    """An SVG path, in pixels."""


@dataclass(frozen=True)
class Scale:
    """A colour map between two values."""

    colormap: str
    low: float
    high: float

    def colours(self, values: Tensor) -> Tensor:
        shares = (values.nan_to_num() - self.low) / (self.high - self.low)
        return torch.from_numpy(colormaps[self.colormap](shares.numpy())[..., :3]).float()

    @property
    def stops(self) -> str:
        return ", ".join(to_hex(colormaps[self.colormap](step / 8)) for step in range(9))


@dataclass(frozen=True, eq=False)
class Slicer:
    """A grid in the order nearest to RAS, cut down to a box."""

    reordering: Reordering
    box: tuple[slice, ...]
    affine: Floats
    """Of the box."""
    rows: Tensor
    """Each voxel's row in `image[mask]`, or -1 outside the mask."""

    @classmethod
    def of(cls, mask: Tensor, affine: Floats, margin_mm: float) -> Self:
        reordering = Reordering.between(affine)
        numbered = mask.flatten().cumsum(0).view(mask.shape) * mask - 1
        rows, affine = reordering.values(numbered), reordering.affine(affine, mask.shape)
        inside = (rows >= 0).nonzero().numpy()
        margin = np.ceil(margin_mm / np.linalg.norm(affine[:3, :3], axis=0)).astype(int)
        start, stop = np.maximum(inside.min(0) - margin, 0), inside.max(0) + margin + 1
        affine[:3, 3] += affine[:3, :3] @ start
        box = tuple(map(slice, start.tolist(), stop.tolist()))
        return cls(reordering, box, affine, rows[box])

    def view(self, image: Tensor) -> Tensor:
        """An image (x, y, z, ...) as stored, on this grid."""
        return self.reordering.values(image)[self.box]

    def cuts(self, axial: int, through: Sequence[int] | None = None) -> list[Cut]:
        """Axial slices over the mask, a coronal and a sagittal one; three pass through a voxel."""
        inside = (self.rows >= 0).nonzero().numpy()
        heights = np.quantile(inside[:, 2], (np.arange(axial) + 0.5) / axial, method="nearest")
        if through is None:
            # A little off the midline, where there is more brain than fluid.
            through = np.quantile(inside[:, 0], 0.42), np.median(inside[:, 1])
        else:
            heights[np.abs(heights - through[2]).argmin()] = through[2]
        others = [(CORONAL, int(through[1])), (SAGITTAL, int(through[0]))]
        return [*((AXIAL, z) for z in sorted(set(heights.tolist()))), *others]

    def picture(self, colours: Tensor, cut: Cut, outlined: Tensor | None = None) -> Picture:
        """Of a plane's colours (rows, columns, 3), and the border of some of its pixels."""
        (axis, index), (rows, columns) = cut, colours.shape[:2]
        width, height = np.delete(np.linalg.norm(self.affine[:3, :3], axis=0), axis)
        centre = (np.array(self.rows.shape) - 1) / 2
        centre[axis] = index
        return Picture(
            png(colours),
            columns,
            rows,
            round(columns * width / (rows * height), 4),
            "PA" if axis == SAGITTAL else "LR",
            f"{'xyz'[axis]} = {round((self.affine @ [*centre, 1])[axis])}",
            "" if outlined is None else _border(outlined),
        )

    def painted(self, paint: Callable[[Tensor], Tensor], cut: Cut) -> Tensor:
        """A plane's colours, where `paint` gives those (n, 3) of the mask's rows (n,)."""
        rows = plane(self.rows, cut)
        colours = torch.zeros(*rows.shape, 3)
        if (inside := rows >= 0).any():
            colours[inside] = paint(rows[inside])
        return colours

    def mosaic(self, paint: Callable[[Tensor], Tensor], cuts: Sequence[Cut]) -> list[Picture]:
        return [self.picture(self.painted(paint, cut), cut) for cut in cuts]


def plane(volume: Tensor, cut: Cut) -> Tensor:
    """A slice (rows, columns, ...) of an RAS volume, with the front or the top of the head up."""
    return volume.select(*cut).transpose(0, 1).flip(0)


def grey(values: Tensor, white: float) -> Tensor:
    return (values.nan_to_num() / max(white, 1e-30))[..., None].expand(*values.shape, 3).clone()


def png(colours: Tensor) -> str:
    """Colours (rows, columns, 3) from 0 to 1, as a data URI."""
    file, pixels = io.BytesIO(), (colours.clamp(0, 1) * 255).round().byte().contiguous()
    Image.fromarray(pixels.numpy()).save(file, "png", compress_level=2)
    return data_uri("image/png", file.getvalue())


def data_uri(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"


def _border(inside: Tensor) -> str:
    padded = pad(inside, (1, 1, 1, 1))
    level = (padded[1:, 1:] != padded[:-1, 1:]).nonzero().tolist()
    upright = (padded[1:, 1:] != padded[1:, :-1]).nonzero().tolist()
    return "".join([*(f"M{x} {y}h1" for y, x in level), *(f"M{x} {y}v1" for y, x in upright)])
