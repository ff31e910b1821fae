"""Invertible registration: the flow of a stationary velocity field, then a pose.

This is log-domain demons (Vercauteren et al. 2008) with two savings. The velocity lives on a grid
half as fine as the images, and forces use the fixed image's gradient alone, which never changes.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.diffusion.registration.affine import find_pose
from bids_odfglow.diffusion.registration.anatomy import Anatomy, Features
from bids_odfglow.diffusion.registration.grids import Grid, transformed

STEPS = (20, 20, 12)
"""At voxels 4, 2 and 1 times the fixed grid's."""
SLOPPY_STEPS = (6, 6, 2)

_LEAST_VOXELS = 16
"""A level with fewer along the grid shows no anatomy, and is skipped."""
_FLUID = 1.5
_ELASTIC = 1.2
"""The blur of each step and of the velocity after it, in the level's voxels."""
_DAMPING = 0.05
_MOMENTUM = 0.5


@dataclass(frozen=True, eq=False)
class Warp:
    """The map x -> pose(exp(velocity)(x)), from a fixed brain's positions to a moving brain's."""

    pose: Floats
    grid: Grid
    velocity: Tensor
    """(3, x, y, z) on `grid`, in mm."""

    def forward(self, positions: Tensor) -> Tensor:
        return transformed(self.pose, self._flow(self.velocity, positions))

    def inverse(self, positions: Tensor) -> Tensor:
        target = transformed(np.linalg.inv(self.pose), positions)
        there, back = (_exponential(self.grid, sign * self.velocity) for sign in (1, -1))

        def move(displacement: Tensor, start: Tensor) -> Tensor:
            return start + self.grid.sample(displacement, start, extend=True)

        # On a grid the opposite flow is only nearly the inverse, so its error is fed back.
        first = guess = move(back, target)
        for _ in range(2):
            guess = guess + first - move(back, move(there, guess))
        return guess

    def _flow(self, velocity: Tensor, positions: Tensor) -> Tensor:
        displacement = _exponential(self.grid, velocity)
        return positions + self.grid.sample(displacement, positions, extend=True)


def register(moving: Anatomy, fixed: Anatomy, *, sloppy: bool = False) -> Warp:
    return find_warp(moving, fixed, find_pose(moving, fixed), SLOPPY_STEPS if sloppy else STEPS)


def find_warp(moving: Anatomy, fixed: Anatomy, pose: Floats, steps: tuple[int, ...]) -> Warp:
    """Deform from coarse to fine, with this many steps at each level."""
    knots = fixed.grid.coarsened(fixed.grid.length)
    velocity = fixed.fa.new_zeros(3, *knots.shape)
    scale = float(np.cbrt(np.linalg.det(pose)))
    for level, count in zip(reversed(range(len(steps))), steps, strict=True):
        spacing = fixed.grid.voxel_size * 2**level
        if not count or (level and fixed.grid.length / spacing < _LEAST_VOXELS):
            continue
        coarser, knots = knots, fixed.grid.coarsened(2 * spacing)
        start = Warp(pose, knots, coarser.blur(velocity, 0, knots))
        velocity = _deform(moving.texture(scale * spacing), fixed.texture(spacing), start, count)
    return Warp(pose, knots, velocity)


def _deform(moving: Features, fixed: Features, start: Warp, steps: int) -> Tensor:
    """The velocity after these steps."""
    grid, knots, velocity = fixed.grid, start.grid, start.velocity
    spacing = grid.voxel_size
    used = (fixed.weight > 0).flatten().nonzero()[:, 0]

    def within(image: Tensor) -> Tensor:
        return image.flatten(-3).index_select(-1, used)

    def pooled(values: Tensor) -> Tensor:
        image = values.new_zeros(len(values), fixed.weight.numel()).index_copy_(1, used, values)
        return grid.blur(image.unflatten(1, grid.shape), _FLUID * spacing, knots)

    positions, target, trust = map(
        within, (grid.positions(used.device), fixed.values, fixed.weight)
    )
    slopes = spacing * within(grid.gradient(fixed.values))
    curvature = pooled(trust * slopes.square().sum((0, 1))[None]) + _DAMPING
    change = torch.zeros_like(velocity)
    for _ in range(steps):
        displacement = within(knots.blur(_exponential(knots, velocity), 0, grid))
        values, weight = moving.at(transformed(start.pose, positions + displacement))
        force = pooled((slopes * (weight * trust * (target - values))).sum(1))
        change = _MOMENTUM * change + _GAIN * spacing * force / curvature
        velocity = knots.blur(velocity + change, _ELASTIC * spacing)
    return velocity


_GAIN = 1.0


def _exponential(grid: Grid, velocity: Tensor) -> Tensor:
    """The displacement after flowing for unit time, by scaling and squaring (Arsigny 2006)."""
    longest = velocity.abs().max().item() / grid.spacing.min()
    squarings = math.ceil(math.log2(max(4 * longest, 1)))
    positions, displacement = grid.positions(velocity.device), velocity / 2**squarings
    for _ in range(squarings):
        displacement = displacement + grid.sample(
            displacement, positions + displacement, extend=True
        )
    return displacement
