"""Threshold-free cluster enhancement (Smith and Nichols, 2009), by one pass over each map.

A voxel's score is the sum, over the heights h up to its own, of sqrt(extent) h^2 dh, where the
extent counts the voxels of its cluster at h, joined by faces. Labelling clusters anew at each
height visits a voxel dozens of times. Here voxels enter once, from the highest down, and a
union-find builds the tree of all clusters (Berger et al., 2007), along which the sums accumulate.
"""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bids_odfglow.stats.multiplicity import tail_share
from bids_odfglow.stats.permutation import HEIGHT_STEP

_STEPS = 256
_SUM_UP_TO = np.cumsum((np.arange(_STEPS) * HEIGHT_STEP) ** 2 * HEIGHT_STEP)

# Unsigned indices spare the compiled loops a test for negative ones.
_Indices = NDArray[np.uint32]


@dataclass(frozen=True, eq=False)
class Enhanced:
    """TFCE of every permutation's map."""

    heights: Tensor
    neighbours: _Indices
    maxima: Tensor
    """(permutations,): the largest score of each."""

    def scores(self, row: int = 0) -> Tensor:
        return torch.from_numpy(_scores(self.heights[row].numpy(), self.neighbours))

    def p(self, row: int = 0) -> Tensor:
        """p (voxels,) corrected for family-wise error."""
        return tail_share(self.scores(row), self.maxima)


def enhance(heights: Tensor, mask: Tensor) -> Enhanced:
    """Score maps (permutations, mask voxels) of z in whole steps, as `permutation_test` fills."""
    neighbours, threads = _neighbours(mask), torch.get_num_threads()

    def largest(maps: NDArray[np.uint8]) -> list[float]:
        return [_scores(each, neighbours).max() for each in maps]

    with ThreadPoolExecutor(threads) as pool:
        parts = pool.map(largest, np.array_split(heights.numpy(), threads))
        return Enhanced(heights, neighbours, torch.tensor([x for part in parts for x in part]))


def _neighbours(mask: Tensor) -> _Indices:
    """Each mask voxel's six neighbours (voxels, 6). Those outside get the number of voxels."""
    inside = np.pad(mask.numpy(), 1)
    number = np.full(inside.shape, inside.sum(), dtype=np.uint32)
    number[inside] = np.arange(inside.sum())
    return np.stack([np.roll(number, by, axis)[inside] for axis in range(3) for by in (1, -1)], 1)


# Nothing is cached on disk, because containers and their HOME may be read-only.
@numba.njit(nogil=True)
def _scores(heights: NDArray[np.uint8], neighbours: _Indices) -> NDArray[np.float32]:
    order = _from_the_top(heights)
    parent, extent = _cluster_tree(order, neighbours)
    scores = np.zeros(len(heights), np.float32)
    for node in range(len(order) - 1, -1, -1):
        voxel, below = order[node], order[parent[node]]
        # A root is its own parent, and its sum runs down to zero.
        floor = heights[below] if below != voxel else 0
        gain = np.sqrt(np.float32(extent[node])) * (_SUM_UP_TO[heights[voxel]] - _SUM_UP_TO[floor])
        scores[voxel] = scores[below] + gain
    return scores


@numba.njit(nogil=True)
def _from_the_top(heights: NDArray[np.uint8]) -> _Indices:
    """The voxels above zero, highest first, by a counting sort."""
    above, count = np.empty(len(heights), np.uint32), 0
    for voxel in range(len(heights)):
        above[count] = voxel
        count += heights[voxel] > 0
    place = np.zeros(_STEPS, np.uint32)
    for voxel in above[:count]:
        place[heights[voxel] - 1] += 1
    for step in range(_STEPS - 2, -1, -1):
        place[step] += place[step + 1]
    order = np.empty(count, np.uint32)
    for voxel in above[:count]:
        order[place[heights[voxel]]] = voxel
        place[heights[voxel]] += 1
    return order


@numba.njit(nogil=True)
def _cluster_tree(order: _Indices, neighbours: _Indices) -> tuple[_Indices, _Indices]:
    """Node i is the cluster of voxel order[i] as that enters: its parent node, and its extent."""
    count = len(order)
    node_of = np.full(len(neighbours) + 1, count, np.uint32)
    parent, extent = np.empty(count, np.uint32), np.empty(count, np.uint32)
    # The union-find proper: links lead to a cluster's root, which knows its newest node.
    link, newest = np.empty(count, np.uint32), np.empty(count, np.uint32)
    touching = np.empty(6, np.uint32)
    for index in range(count):
        node = root = np.uint32(index)
        voxel, found, size = order[node], 0, np.uint32(1)
        for side in range(6):
            touching[found] = node_of[neighbours[voxel, side]]
            found += touching[found] < count
        node_of[voxel] = parent[node] = link[node] = node
        for side in range(found):
            other = link[touching[side]]
            while other != link[other]:
                link[other] = link[link[other]]
                other = link[other]
            link[touching[side]] = other
            if other != root:
                joined = newest[other]
                parent[joined] = node
                if extent[joined] >= size:
                    root, other = other, root
                link[other] = root
                size += extent[joined]
        extent[node], newest[root] = size, node
    return parent, extent
