"""The field under which b0s of opposite phase encoding agree (Andersson et al. 2003).

With u the displacement of the first image along its phase encoding, and k the second's as a
multiple of it (near -1), this minimises, as Ruthotto et al. (2012) do,

    | A(x + u) (1 + u') - B(x + k u) (1 + k u') |^2  +  smoothness |grad u|^2

and the rigid motion between the two, from coarse grids to fine ones.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bids_odfglow.diffusion.correction.head import Head
from bids_odfglow.diffusion.correction.sampling import blurred, trilinear
from bids_odfglow.diffusion.correction.warps import Field, Warps, rigid, rigid_derivatives
from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.diffusion.grids import Grid, transformed_points
from bids_odfglow.diffusion.series import Series

_SMOOTHNESS = 0.05
_FINEST_MM = 2.0
_MAX_MEAN_SHIFT_MM = 10.0


def reverse_pair(runs: Sequence[Series], reverse: Sequence[Series]) -> tuple[int, int] | str:
    """Which two of `[*runs, *reverse]` give the field or, as a sentence, why none do."""
    skipped = "Susceptibility distortion was not corrected: "
    shifts = [series.shift_per_hertz for series in (*runs, *reverse)]
    usable = {
        index: shift / np.linalg.norm(shift)
        for index, (series, shift) in enumerate(zip((*runs, *reverse), shifts, strict=True))
        if shift is not None and shift.any() and series.table.b0.any()
    }
    if all(shift is not None for shift in shifts[: len(runs)]):
        for first, second in itertools.combinations(usable, 2):
            if usable[first] @ usable[second] < -0.95:
                return first, second
    if len(shifts) > 1 and any(shift is None for shift in shifts):
        return skipped + "a sidecar lacks a signed PhaseEncodingDirection or TotalReadoutTime."
    return skipped + "there are no b0s with opposite phase encoding."


def estimate_field(first: Warps, second: Warps, head: Head) -> Field:
    """The field on the reference grid. Refines the rough pose that `second` has."""
    shift = first.stack.series.shift_per_hertz
    assert shift is not None
    mm_per_hertz = float(np.linalg.norm(shift))
    # A move along the phase encoding looks like a uniform field. Like topup, take it for one.
    along = (second.poses[0, :3, 3] - first.poses[0, :3, 3]) @ shift / mm_per_hertz
    if abs(along) < _MAX_MEAN_SHIFT_MM:
        second.poses[:, :3, 3] -= along * shift / mm_per_hertz

    finest = max(_FINEST_MM, head.grid.voxel_size)
    shifts = torch.zeros(2, 2, 2, device=head.points.device)
    for level in range(int(np.log2(16 / finest) + 0.25), -1, -1):
        grid = head.grid.thinned(finest * 2**level if level else _FINEST_MM)
        shifts = functional.interpolate(
            shifts[None, None], grid.shape, mode="trilinear", align_corners=True
        )[0, 0]
        sigma_mm = finest * (0.6 * 2**level if level else 0.35)
        one, other = (_Image.of(w, head, sigma_mm, mm_per_hertz) for w in (first, second))
        for _ in range(5):
            shifts += _step(shifts, one, other, grid)
    return Field(shifts / mm_per_hertz, grid)


@dataclass(frozen=True, eq=False)
class _Image:
    """A run's blurred b0 with its gradient (4, x, y, z), and its shift (3,) for each mm of u."""

    warps: Warps
    channels: Tensor
    shift: Floats

    @classmethod
    def of(cls, warps: Warps, head: Head, sigma_mm: float, mm_per_hertz: float) -> "_Image":
        stack, shift = warps.stack, warps.stack.series.shift_per_hertz
        assert shift is not None
        image = blurred(stack.mean_b0(), stack.grid, sigma_mm)
        voxels = stack.grid.voxels(transformed_points(warps.poses[0], head.points))
        image /= trilinear(image[None], voxels[None]).mean() + 1e-20
        return cls(warps, torch.stack([image, *torch.gradient(image)]), shift / mm_per_hertz)

    def unwarp(self, points: Tensor, shifts: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Values, their gradients in scanner axes, and where they were measured."""
        grid = self.warps.stack.grid
        seen = transformed_points(self.warps.poses[0], points)
        voxels = grid.voxels(seen + shifts[..., None] * seen.new_tensor(self.shift))
        values = trilinear(self.channels, voxels.expand(4, *voxels.shape)).movedim(0, -1)
        gradients = values[..., 1:] @ values.new_tensor(np.linalg.inv(grid.affine[:3, :3]))
        return values[..., 0], gradients, grid.inside(voxels, margin=1.0)


def _step(shifts: Tensor, one: _Image, other: _Image, grid: Grid) -> Tensor:
    """A Gauss-Newton step of the shifts, with that of the other image's pose solved and taken."""
    points, to_voxels = grid.points(shifts.device), np.linalg.inv(grid.affine[:3, :3])
    rates = [to_voxels @ (image.shift @ image.warps.poses[0, :3, :3]) for image in (one, other)]
    axis = int(np.abs(rates[0]).argmax())
    (a, a_gradient, a_inside), (b, b_gradient, b_inside) = (
        image.unwarp(points, shifts) for image in (one, other)
    )
    a_jacobian, b_jacobian = (1 + rate[axis] * _slope(shifts, axis) for rate in rates)
    weight = a_inside * b_inside
    residual = weight * (a * a_jacobian - b * b_jacobian)
    a_gradient *= (weight * a_jacobian)[..., None]
    b_gradient *= (weight * b_jacobian)[..., None]
    by_shift = a_gradient @ a.new_tensor(one.shift) - b_gradient @ a.new_tensor(other.shift)
    by_slope = weight * (a * rates[0][axis] - b * rates[1][axis])

    rotation = other.warps.poses[0, :3, :3]
    across = np.linalg.svd((other.shift @ rotation)[None])[2][1:]
    free = np.block([[across, np.zeros((2, 3))], [np.zeros((3, 3)), np.eye(3)]])
    by_pose = rigid_derivatives(points, b_gradient @ a.new_tensor(rotation)).flatten(0, 2)
    by_pose = a.new_tensor(free) @ by_pose.T
    to_pose = torch.linalg.inv(by_pose @ by_pose.T + 1e-4 * torch.eye(5).to(a)) @ by_pose
    stiffness = _SMOOTHNESS / grid.spacing**2

    def forward(step: Tensor) -> Tensor:
        return torch.addcmul(by_shift * step, by_slope, _slope(step, axis))

    def backward(change: Tensor) -> Tensor:
        change = change - (to_pose @ change.flatten() @ by_pose).view_as(change)
        return by_shift * change + _slope_transposed(by_slope * change, axis)

    step = _conjugate_gradients(
        lambda step: backward(forward(step)) + _roughness(step, stiffness),
        -backward(residual) - _roughness(shifts, stiffness),
        by_shift.square() + by_slope.square() / 2 + 2 * stiffness.sum(),
    )
    # The images are linear in the shift for no more than a voxel.
    step = step.clamp(-grid.spacing[axis], grid.spacing[axis])
    move = (to_pose @ (residual + forward(step)).flatten()).double().cpu().numpy()
    other.warps.poses @= rigid(move @ free)
    return step


def _slope(values: Tensor, axis: int) -> Tensor:
    """Central differences, and zero at the two ends."""
    slope, inner = torch.zeros_like(values), values.shape[axis] - 2
    ahead, behind = values.narrow(axis, 2, inner), values.narrow(axis, 0, inner)
    torch.sub(ahead, behind, out=slope.narrow(axis, 1, inner))
    return slope.mul_(0.5)


def _slope_transposed(values: Tensor, axis: int) -> Tensor:
    result, inner = torch.zeros_like(values), values.shape[axis] - 2
    result.narrow(axis, 2, inner).add_(values.narrow(axis, 1, inner), alpha=0.5)
    result.narrow(axis, 0, inner).sub_(values.narrow(axis, 1, inner), alpha=0.5)
    return result


def _roughness(values: Tensor, stiffness: Floats) -> Tensor:
    """The gradient of half the weighted squares of differences between neighbours."""
    result = torch.zeros_like(values)
    for axis, weight in enumerate(stiffness):
        differences = values.diff(dim=axis)
        result.narrow(axis, 1, differences.shape[axis]).add_(differences, alpha=weight)
        result.narrow(axis, 0, differences.shape[axis]).sub_(differences, alpha=weight)
    return result


def _conjugate_gradients(
    product: Callable[[Tensor], Tensor], right: Tensor, diagonal: Tensor
) -> Tensor:
    solution, direction = torch.zeros_like(right), right / diagonal
    size = (right * direction).sum()
    for _ in range(20):
        image = product(direction)
        length = size / ((direction * image).sum() + 1e-30)
        solution.addcmul_(direction, length)
        right.addcmul_(image, -length)
        scaled = right / diagonal
        before, size = size, (right * scaled).sum()
        direction = scaled.addcmul_(direction, size / (before + 1e-30))
    return solution
