"""The symmetries of a voxel grid: the 48 of a cube, or the 8 of a square."""

from dataclasses import dataclass, replace
from functools import cache
from itertools import compress, permutations, product
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor


@dataclass(frozen=True)
class Symmetry:
    """New axis i is old axis `order[i]`, and runs backwards if i is in `flipped`."""

    order: tuple[int, ...]
    flipped: tuple[int, ...]

    @property
    def matrix(self) -> Tensor:
        """Takes a vector's components on the old axes to those on the new."""
        matrix = torch.eye(len(self.order), dtype=torch.float64)[list(self.order)]
        matrix[list(self.flipped)] *= -1
        return matrix

    def inverse(self) -> Self:
        order = tuple(map(self.order.index, range(len(self.order))))
        return replace(self, order=order, flipped=tuple(self.order[new] for new in self.flipped))

    def values(self, image: Tensor) -> Tensor:
        """An image (*grid, ...) on the new axes."""
        moved = image.permute(*self.order, *range(len(self.order), image.ndim))
        return moved.flip(self.flipped) if self.flipped else moved


@cache
def symmetries(axes: int) -> tuple[Symmetry, ...]:
    """The identity comes first."""
    flips = [tuple(compress(range(axes), flip)) for flip in product((False, True), repeat=axes)]
    return tuple(Symmetry(*choice) for choice in product(permutations(range(axes)), flips))


def voxel_axes(affine: NDArray[np.float64]) -> NDArray[np.float64]:
    """The orthogonal matrix whose columns are the grid's axes, in scanner axes."""
    columns = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    left, _, right = np.linalg.svd(columns)
    return np.asarray(left @ right)


def nearest_ras(affine: NDArray[np.float64]) -> tuple[Symmetry, Tensor]:
    """The reordering that brings a grid's axes nearest the scanner's, and the rotation left over.

    The rotation's columns are the reordered grid's axes, in scanner axes.
    """
    axes = torch.tensor(voxel_axes(affine), dtype=torch.float64)
    candidates = [(symmetry, axes @ symmetry.matrix.T) for symmetry in symmetries(3)]
    # Unequal weights settle a slab at exactly 45 degrees the same way for every storage order.
    weights = torch.tensor([[1.002, 1e-4, 2e-4], [0, 1.001, 3e-4], [0, 0, 1]], dtype=torch.float64)
    return max(candidates, key=lambda candidate: (candidate[1] * weights).sum().item())
