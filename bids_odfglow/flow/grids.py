"""Moving values between a list of voxels, a grid, and a coarser grid with more channels."""

import torch
from torch import Tensor


class Sites:
    """The foreground of a batch of grids (batch, *grid), whose values are kept as rows."""

    def __init__(self, mask: Tensor, device: torch.device | None = None) -> None:
        self.mask = mask
        self._positions = mask.flatten().nonzero()[:, 0].to(device, non_blocking=True)

    def scatter(self, rows: Tensor) -> Tensor:
        """(sites, channels) -> (batch, *grid, channels), with zeros in the background."""
        grid = rows.new_zeros(self.mask.numel(), rows.shape[-1])
        return grid.index_copy_(0, self._positions, rows).view(*self.mask.shape, -1)

    def gather(self, grid: Tensor) -> Tensor:
        return grid.flatten(0, self.mask.ndim - 1).index_select(0, self._positions)

    def multiply(self, rows: Tensor, matrices: Tensor) -> Tensor:
        """Each row times its own grid's matrix, of (batch, channels, channels)."""
        if len(matrices) == 1:
            return rows @ matrices[0]
        grids = self.scatter(rows)
        return self.gather((grids.flatten(1, -2) @ matrices).view(grids.shape))


def row_numbers(mask: Tensor) -> Tensor:
    """Each voxel's row in `values[mask]`, and -1 in the background.

    Cropping or turning these numbers crops or turns a field, without a dense copy of its values.
    """
    return torch.where(mask, mask.flatten().cumsum(0, dtype=torch.int32).view(mask.shape) - 1, -1)


def bounding_box(mask: Tensor) -> tuple[slice, ...]:
    voxels = mask.nonzero()
    corners = zip(voxels.amin(0).tolist(), voxels.amax(0).tolist(), strict=True)
    return tuple(slice(first, last + 1) for first, last in corners)


def pad_background(rows: Tensor, shape: list[int]) -> Tensor:
    """Extend a grid of row numbers at its far ends."""
    padded = rows.new_full(shape, -1)
    padded[tuple(slice(size) for size in rows.shape)] = rows
    return padded


def squeeze(x: Tensor, factor: int = 2) -> Tensor:
    """Fold each cell of factor^axes sites of (batch, *grid, channels) into one site's channels."""
    batch, *grid, _ = x.shape
    cells = x.reshape(batch, *(n for size in grid for n in (size // factor, factor)), -1)
    outer, inner = range(1, 2 * len(grid), 2), range(2, 2 * len(grid) + 1, 2)
    return cells.permute(0, *outer, *inner, -1).flatten(len(grid) + 1)


def unsqueeze(x: Tensor, factor: int = 2) -> Tensor:
    batch, *grid, _ = x.shape
    cells = x.reshape(batch, *grid, *[factor] * len(grid), -1)
    interleaved = (n for axis in range(1, len(grid) + 1) for n in (axis, axis + len(grid)))
    return cells.permute(0, *interleaved, -1).reshape(batch, *(n * factor for n in grid), -1)
