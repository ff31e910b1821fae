"""The order in which a grid's voxels are stored, which no result may depend on."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.gradients import Floats, voxel_axes
from bids_odfglow.diffusion.series import PhaseEncoding
from bids_odfglow.geometry.symmetries import nearest_ras

RAS = np.eye(4)


@dataclass(frozen=True)
class Reordering:
    """New axis i is old axis `order[i]`, and runs backwards if i is in `flipped`."""

    order: tuple[int, ...]
    flipped: tuple[int, ...]

    @classmethod
    def between(cls, affine: Floats, like: Floats = RAS) -> Self:
        """The reordering that points a grid's axes most nearly along those of another."""
        symmetry, _ = nearest_ras(torch.from_numpy(voxel_axes(like).T @ affine[:3, :3]))
        return cls(symmetry.order, tuple(new for new in range(3) if symmetry.signs[new] < 0))

    def inverse(self) -> Self:
        order = tuple(self.order.index(old) for old in range(3))
        return replace(self, order=order, flipped=tuple(self.order[new] for new in self.flipped))

    def values(self, image: Tensor) -> Tensor:
        """An image (x, y, z, ...) in the new order."""
        moved = image.permute(*self.order, *range(3, image.ndim))
        return moved.flip(self.flipped) if self.flipped else moved

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape[old] for old in self.order)

    def affine(self, affine: Floats, shape: tuple[int, ...]) -> Floats:
        """The new affine, from the old affine and the old shape."""
        moved = affine[:, [*self.order, 3]]
        for new in self.flipped:
            moved[:, 3] += moved[:, new] * (shape[self.order[new]] - 1)
            moved[:, new] *= -1
        return moved

    def encoding(self, encoding: PhaseEncoding) -> PhaseEncoding:
        if encoding.axis is None:
            return encoding
        axis = self.order.index(encoding.axis)
        if encoding.polarity is not None and axis in self.flipped:
            return replace(encoding, axis=axis, polarity=1 if encoding.polarity < 0 else -1)
        return replace(encoding, axis=axis)
