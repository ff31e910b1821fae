"""Blurring images, and reading them between their voxels."""

import itertools
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bids_odfglow.diffusion.grids import Grid


def blurred(images: Tensor, grid: Grid, sigma_mm: float, onto: Grid | None = None) -> Tensor:
    """Images (..., x, y, z) under a Gaussian, on their grid or on a thinned one."""
    matrices = []
    for old, new, spacing in zip(grid.shape, (onto or grid).shape, grid.spacing, strict=True):
        offsets = torch.linspace(0, old - 1, new)[:, None] - torch.arange(old)
        weights = (-0.5 * (offsets * spacing / sigma_mm) ** 2).softmax(1)
        # Denormal numbers would slow the products down many times over.
        matrices.append(functional.threshold(weights, 1e-7, 0))
    return _along_axes(images, matrices)


def trilinear(images: Tensor, voxels: Tensor) -> Tensor:
    """Each of the images (n, x, y, z) at its own voxels (n, ..., 3). Edges are continued."""
    scale = 2 / (voxels.new_tensor(images.shape[1:]) - 1).clamp_min(1)
    unit = (voxels * scale - 1).reshape(len(images), 1, 1, -1, 3)
    values = functional.grid_sample(
        images.permute(0, 3, 2, 1)[:, None], unit, padding_mode="border", align_corners=True
    )
    return values.reshape(voxels.shape[:-1])


def cubic_spline(image: Tensor, voxels: Tensor) -> Tensor:
    """The interpolating cubic B-spline of an image (x, y, z) at voxels (3, points).

    Edges are continued. Beside bright voxels a spline rings below zero, where signal has no
    logarithm, so a value is kept above half the least of the eight voxels around it.
    """
    coefficients = _along_axes(image, [_prefilter(n) for n in image.shape])
    least = functional.pad(image[None], (1, 2) * 3, mode="replicate")[0].flatten()
    strides, flat = coefficients.stride(), coefficients.flatten()
    for stride in strides:
        least = torch.minimum(least[:-stride], least[stride:])
    floor = torch.minimum(least, least / 2)[sum(strides) :]
    last = voxels.new_tensor(image.shape)[:, None] - 1

    def evaluate(block: Tensor) -> Tensor:
        block = torch.minimum(block.clamp_min(0), last)
        corner = block.int()
        x, y, z = _spline_weights(block - corner).unbind(1)
        first = corner[0] * strides[0] + corner[1] * strides[1] + corner[2]
        value = torch.zeros_like(x[0])
        for i, j in itertools.product(range(4), repeat=2):
            row = flat[i * strides[0] + j * strides[1] :]
            line = row.index_select(0, first).mul_(z[0])
            for k in (1, 2, 3):
                line.addcmul_(row[k:].index_select(0, first), z[k])
            value.addcmul_(line.mul_(x[i]), y[j])
        return torch.maximum(value, floor.index_select(0, first))

    return torch.cat([evaluate(b) for b in voxels.split(2**23 if image.is_cuda else 2**15, 1)])


def _spline_weights(fraction: Tensor) -> Tensor:
    ends = torch.stack([1 - fraction, fraction])
    squares = ends * ends
    outer, inner = squares * ends / 6, squares * (ends / 2 - 1) + 2 / 3
    return torch.stack([outer[0], inner[1], inner[0], outer[1]])


@cache
def _prefilter(size: int) -> Tensor:
    """(size + 3, size): from voxels to the spline's coefficients at -1, 0, ..., size + 1."""
    margin = 8
    continued = np.pad(np.eye(size), ((margin, margin), (0, 0)), mode="edge")
    n = len(continued)
    collocation = (4 * np.eye(n) + np.eye(n, k=1) + np.eye(n, k=-1)) / 6
    collocation[[0, -1], [0, -1]] = 5 / 6
    matrix = np.linalg.solve(collocation, continued)[margin - 1 : margin + size + 2]
    return torch.from_numpy(np.where(np.abs(matrix) > 1e-9, matrix, 0)).float()


def _along_axes(images: Tensor, matrices: list[Tensor]) -> Tensor:
    x, y, z = (matrix.to(images) for matrix in matrices)
    planes = y @ (images @ z.T)
    return (x @ planes.flatten(-2)).view(*planes.shape[:-3], len(x), len(y), len(z))
