"""Rigid registration of two images that may differ in contrast."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.correction.head import Head, sandwich
from bids_odfglow.diffusion.correction.sampling import Grid, blurred, transformed, trilinear
from bids_odfglow.diffusion.correction.warps import (
    RIGID,
    rigid,
    rigid_derivatives,
    rigid_parameters,
    rigid_size,
    terms,
)
from bids_odfglow.diffusion.gradients import Floats

_KNOTS = 7


@dataclass(frozen=True, eq=False)
class Picture:
    """An image (x, y, z), and a weight between 0 and 1 for where it was measured."""

    values: Tensor
    measured: Tensor
    grid: Grid

    def moved(self, pose: Floats) -> "Picture":
        """The picture that `register` would find in place, if it found this one at `pose`."""
        return replace(self, grid=Grid(self.grid.shape, np.linalg.inv(pose) @ self.grid.affine))

    def at(self, points: Tensor, sigma_mm: float) -> Tensor:
        return _read(blurred(self.values, self.grid, sigma_mm)[None], self.grid, points)[0]

    def weight(self, points: Tensor) -> Tensor:
        measured = _read(self.measured[None], self.grid, points)[0]
        return measured**4 * self.grid.inside(self.grid.voxels(points))


def register(
    fixed: Picture, moving: Picture, head: Head, same_contrast: bool, reach_mm: float
) -> Floats:
    """The pose (4, 4) that takes points of `fixed` to those of `moving`.

    It leaves the least of `moving` unexplained by a regression on `fixed`, and is the identity
    unless it is measurable. `reach_mm` is the widest blur, about half the distance it can bridge.
    """
    pose, error = np.eye(4), np.zeros(RIGID)
    levels = max(int(np.log2(reach_mm / head.fine_mm) + 0.5), 0)
    for level in range(levels, -1, -1):
        sigma_mm = 0.8 * head.fine_mm * 2**level
        points = head.points[: 4000 if level else 2 * head.count]
        regressors = _regressors(fixed, points, sigma_mm, same_contrast)
        pose, error = _descend(regressors, fixed.weight(points), points, moving, sigma_mm, pose)
    moved = head.measurable(rigid_size(rigid_parameters(pose)), rigid_size(error))
    return pose if moved else np.eye(4)


def _regressors(fixed: Picture, points: Tensor, sigma_mm: float, same_contrast: bool) -> Tensor:
    """Functions (points, regressors) of an image that have no direction, so cannot mimic a shift.

    Across contrasts, one intensity can mean two things: a b0 is as grey in the cortex as halfway
    from fluid to skull. How a point differs from its surroundings tells them apart.
    """
    value = fixed.at(points, sigma_mm)
    scale = value.abs().mean() + 1e-20
    near, far = (fixed.at(points, k * sigma_mm) / scale for k in (1.7, 3.5))
    value = value / scale
    context = torch.stack([torch.ones_like(value), near - value, far - value], -1)
    if same_contrast:
        return torch.cat([context[:, :2], value[:, None]], 1)
    knots = value.quantile(torch.linspace(0, 0.95, _KNOTS).to(value))
    ramps = torch.cat([context[:, :1], (value[:, None] - knots).clamp_min(0)], 1)
    shading = value[:, None] * terms(points)[:, 1:]
    return torch.cat([(ramps[:, :, None] * context[:, None]).flatten(1), shading], 1)


def _descend(
    regressors: Tensor, weight: Tensor, points: Tensor, moving: Picture, sigma: float, pose: Floats
) -> tuple[Floats, Floats]:
    """Robust Gauss-Newton steps; the pose reached, and its parameters' standard errors."""
    image = blurred(moving.values, moving.grid, sigma)
    images = torch.stack([image, *torch.gradient(image)]) / (image.abs().mean() + 1e-20)
    to_voxels = np.linalg.inv(moving.grid.affine[:3, :3])
    regressors, robust = regressors.double(), torch.ones_like(weight)
    for _ in range(15):
        seen = transformed(points, pose)
        values = _read(images, moving.grid, seen).T
        gradients = values[:, 1:] @ values.new_tensor(to_voxels @ pose[:3, :3])
        columns = torch.cat([rigid_derivatives(points, gradients), values[:, :1]], 1).double()
        weights = (weight * moving.weight(seen) * robust)[:, None]
        weighted = regressors * weights
        columns -= regressors @ (_inverse(weighted.T @ regressors) @ (weighted.T @ columns))
        derivatives, residuals = columns[:, :RIGID], columns[:, RIGID].float()
        weighted = (derivatives * weights).float()
        inverse = _inverse(weighted.T.double() @ derivatives).cpu().numpy()
        step = -inverse @ (residuals @ weighted).cpu().numpy()
        pose = pose @ rigid(step)
        robust = 1 / (1 + (residuals / (4 * residuals.abs().median() + 1e-6)) ** 2)
        if rigid_size(step) < 0.003 * sigma:
            break
    return pose, np.sqrt(sandwich(points, weighted, residuals, inverse))


def _inverse(normal: Tensor) -> Tensor:
    ridge = 1e-8 * normal.diagonal().mean() + 1e-12
    inverse: Tensor = torch.linalg.inv(normal + ridge * torch.eye(len(normal)).to(normal))
    return inverse


def _read(images: Tensor, grid: Grid, points: Tensor) -> Tensor:
    return trilinear(images, grid.voxels(points).expand(len(images), -1, -1))
