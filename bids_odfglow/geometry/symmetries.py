"""The symmetries of a voxel grid: the 48 of a cube, or the 8 of a square."""

from dataclasses import dataclass
from functools import cache
from itertools import permutations, product

import torch
from torch import Tensor


@dataclass(frozen=True)
class Symmetry:
    """New axis i is old axis `order[i]`, reversed where `signs[i]` is -1."""

    order: tuple[int, ...]
    signs: tuple[int, ...]

    @property
    def matrix(self) -> Tensor:
        """Takes a vector's components on the old axes to those on the new."""
        axes = torch.eye(len(self.order), dtype=torch.float64)
        return axes[list(self.order)] * torch.tensor(self.signs)[:, None]

    def of_grid(self, grid: Tensor) -> Tensor:
        reversed_axes = [axis for axis, sign in enumerate(self.signs) if sign < 0]
        return grid.permute(self.order).flip(reversed_axes)


@cache
def symmetries(axes: int) -> tuple[Symmetry, ...]:
    """The identity comes first."""
    choices = product(permutations(range(axes)), product((1, -1), repeat=axes))
    return tuple(Symmetry(order, signs) for order, signs in choices)


def nearest_ras(affine: Tensor) -> tuple[Symmetry, Tensor]:
    """The reordering that brings a grid's axes nearest the scanner's, and the rotation left over.

    The rotation's columns are the reordered grid's axes, in scanner axes.
    """
    left, _, right = torch.linalg.svd(affine[:3, :3] / affine[:3, :3].norm(dim=0))
    candidates = [(symmetry, left @ right @ symmetry.matrix.T) for symmetry in symmetries(3)]
    # Unequal weights settle a slab at exactly 45 degrees the same way for every storage order.
    weights = torch.tensor([[1.002, 1e-4, 2e-4], [0, 1.001, 3e-4], [0, 0, 1]], dtype=torch.float64)
    return max(candidates, key=lambda candidate: (candidate[1] * weights).sum().item())
