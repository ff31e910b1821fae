"""Running a fully convolutional model over a whole field, a tile at a time."""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise, product

import torch
from torch import Tensor

from bids_odfglow.flow.grids import Sites, bounding_box, pad_background, row_numbers
from bids_odfglow.flow.presets import Architecture

_CPU_EDGE, _GPU_EDGE, _SMALLEST_EDGE = 64, 192, 8

InTile = Callable[[Tensor, Sites, Tensor], Tensor]
"""From a tile's row numbers, its sites and which of its rows are wanted, to those rows' values."""


def in_tiles(
    function: InTile, mask: Tensor, architecture: Architecture, edge: int | None = None
) -> Tensor:
    """What `function` would give on the whole grid, as rows (voxels, channels) of `mask`.

    Margins cover the receptive field, and empty tiles are skipped. A GPU that runs out of memory
    starts again with smaller tiles.
    """
    edge = edge or (_GPU_EDGE if mask.is_cuda else _CPU_EDGE)
    try:
        return _tiled(function, mask, architecture, edge)
    except torch.OutOfMemoryError:
        if edge <= _SMALLEST_EDGE:
            raise
    return in_tiles(function, mask, architecture, edge // 2)


def _tiled(function: InTile, mask: Tensor, architecture: Architecture, edge: int) -> Tensor:
    stride = architecture.stride
    margin = _round_up(architecture.reach, stride)
    rows = row_numbers(mask)
    if architecture.voxelwise:
        # Such a model sees the background exactly as it sees the space beyond the grid.
        rows = rows[bounding_box(mask)]
    rows = pad_background(rows, [_round_up(size, stride) for size in rows.shape])
    result = None
    for core in product(*(_spans(size, edge, stride) for size in rows.shape)):
        wanted = rows[core][rows[core] >= 0]
        if not len(wanted):
            continue
        tile = rows[tuple(slice(max(0, s.start - margin), s.stop + margin) for s in core)]
        present = tile[tile >= 0]
        # Both lists of row numbers ascend, since cropping keeps their order.
        output = function(present, Sites(tile[None] >= 0), torch.searchsorted(present, wanted))
        if result is None:
            result = output.new_empty(int(mask.sum()), output.shape[-1])
        result[wanted] = output
    assert result is not None, "the mask is empty"
    return result


def _spans(size: int, edge: int, stride: int) -> Iterator[slice]:
    step = _round_up(math.ceil(size / math.ceil(size / edge)), stride)
    return (slice(*ends) for ends in pairwise([*range(0, size, step), size]))


def _round_up(value: int, multiple: int) -> int:
    return math.ceil(value / multiple) * multiple
