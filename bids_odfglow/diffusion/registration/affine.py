"""Affine registration, by inverse compositional Gauss-Newton steps (Baker and Matthews 2004).

A pose is a matrix (4, 4) that takes a position in the fixed brain to the same place in the moving.
"""

import math
from itertools import product

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.diffusion.registration.anatomy import Features, ScalarMaps

_OUTLINE_VOXELS, _COARSE_VOXELS, _FINE_VOXELS = 14, 24, 48
"""The number of voxels along the fixed grid at each level."""
_WINDOW = 3.0
_PITCHES = (0.0, -0.45, 0.45)
"""Starting nods, in radians: the way in which heads and slabs differ most."""
_RISES = (0.0, -1.0, 1.0, -1.8, 1.8)
"""Starting heights of a slab, in units of how much its spread falls short of the brain's."""
_STEPS = 12
_STIFFNESS = 0.01
"""How strongly a pose is held to a scaled rotation where a thin slab says too little."""


def find_pose(moving: ScalarMaps, fixed: ScalarMaps) -> Floats:
    """Try several starts on coarse grids, and refine the one that ends best."""
    spacing = _spacing(fixed, _OUTLINE_VOXELS)
    starts = _distinct(_starts(moving, fixed), fixed, spacing)
    poses = _descend(moving.outline(spacing), fixed.outline(spacing), starts)
    if len(starts) > len(_PITCHES):
        # A slab's outline says little and may mislead, so its texture gets the starts as well.
        poses = torch.cat([poses, starts])
    coarse = _textures(moving, fixed, _COARSE_VOXELS)
    poses = _descend(*coarse, _distinct(poses, fixed, spacing / 2))
    correlation, overlap = _agreement(*coarse, poses)
    # Any two brains correlate well where they barely touch, or where one is shrunk to a few voxels.
    evidence = correlation * (overlap * poses.det().clamp(0, 1)).sqrt()
    best = poses[evidence.nan_to_num(-1).argmax()]
    fine = _textures(moving, fixed, _FINE_VOXELS, pose_scale(best.numpy()))
    return _descend(*fine, best[None])[0].numpy()


def pose_correlation(moving: ScalarMaps, fixed: ScalarMaps, pose: Floats) -> float:
    """The correlation of the two brains' texture, where they overlap."""
    textures = _textures(moving, fixed, _FINE_VOXELS, pose_scale(pose))
    return _agreement(*textures, torch.from_numpy(pose)[None])[0].nan_to_num(0).item()


def pose_scale(pose: Floats) -> float:
    return float(np.cbrt(np.linalg.det(pose)))


def mean_pose(poses: list[Floats], centre: Floats) -> Floats:
    """The mean rotation after the mean stretch, taking `centre` to its mean image."""
    stacked = np.stack(poses)
    left, scales, right = np.linalg.svd(stacked[:, :3, :3])
    stretch = (right.mT * scales[:, None] @ right).mean(0)
    left, _, right = np.linalg.svd((left @ right).mean(0))
    mean = np.eye(4)
    mean[:3, :3] = left @ right @ stretch
    mean[:3, 3] = stacked[:, :3].mean(0) @ [*centre, 1] - mean[:3, :3] @ centre
    return mean


def _spacing(fixed: ScalarMaps, voxels: int) -> float:
    return max(fixed.grid.length / voxels, fixed.grid.voxel_size)


def _textures(
    moving: ScalarMaps, fixed: ScalarMaps, voxels: int, scale: float = 1.0
) -> tuple[Features, Features]:
    """`scale` is the moving brain's size over the fixed one's."""
    spacing = _spacing(fixed, voxels)
    return moving.texture(scale * spacing, _WINDOW), fixed.texture(spacing, _WINDOW)


def _starts(moving: ScalarMaps, fixed: ScalarMaps) -> Tensor:
    """Poses (starts, 4, 4) that match the brains' centres, but for a slab's height.

    The scale is that of their widths, or 1, since a slab near the vertex is narrow.
    """
    clouds = [anatomy.brain_positions().double().cpu() for anatomy in (moving, fixed)]
    centres = [cloud.mean(1) for cloud in clouds]
    spreads = [torch.linalg.eigvalsh(cloud.cov()).sqrt() for cloud in clouds]
    widths = (spreads[0][1:] / spreads[1][1:]).prod().sqrt().item()
    starts = []
    for scale, rise, pitch in product((widths, 1.0), _RISES, _PITCHES):
        cos, sin = math.cos(pitch), math.sin(pitch)
        rotation = torch.tensor([[1, 0, 0], [0, cos, sin], [0, -sin, cos]], dtype=torch.float64)
        slack = spreads[0][0] - scale * spreads[1][0]
        pose = torch.eye(4, dtype=torch.float64)
        pose[:3, :3] = scale * rotation
        pose[:3, 3] = centres[0] - scale * rotation @ centres[1] + rise * slack * rotation[:, 2]
        starts.append(pose)
    return torch.stack(starts)


def _distinct(poses: Tensor, fixed: ScalarMaps, spacing: float) -> Tensor:
    """Drop each pose that lies within a voxel of an earlier one."""
    moved = _moved(poses, fixed.brain_positions()[:, ::17]).movedim(0, -1).flatten(1)
    apart = torch.cdist(moved, moved).cpu() / math.sqrt(moved.shape[1] / 3)
    return poses[~(apart < spacing).tril(-1).any(1)]


def _moved(poses: Tensor, positions: Tensor) -> Tensor:
    """Positions (3, n) under each pose: (3, poses, n)."""
    rows = poses[:, :3].to(positions)
    return (rows[..., :3] @ positions + rows[..., 3:]).transpose(0, 1).contiguous()


def _agreement(moving: Features, fixed: Features, poses: Tensor) -> tuple[Tensor, Tensor]:
    """Each pose's correlation, and the weight of the voxels that it rests on."""
    used = fixed.weight > 0
    values, weight = moving.at(_moved(poses, fixed.grid.positions(used.device)[:, used]))
    weight, target = weight * fixed.weight[used], fixed.values[:, None, used]
    both, first, second = (
        (weight * a * b).sum((0, 2)) for a, b in ((values, target), (values,) * 2, (target,) * 2)
    )
    return (both / (first * second).sqrt()).cpu(), weight.sum(1).cpu()


def _descend(moving: Features, fixed: Features, poses: Tensor) -> Tensor:
    """Lessen sum w |moving(pose x) - gain fixed(x)|^2, for all poses (poses, 4, 4) at once."""
    used = fixed.weight > 0
    if not used.any():
        return poses
    positions = fixed.grid.positions(used.device)[:, used]
    target, trust = fixed.values[:, None, used], fixed.weight[used]
    # Steps are found about the brain's centre and in units of its radius, to balance them.
    radius = fixed.grid.length / 4
    frame = torch.diag(torch.tensor([radius, radius, radius, 1.0], dtype=torch.float64))
    frame[:3, 3] = positions.mean(1)
    local = torch.cat(
        [(positions - positions.mean(1, True)) / radius, torch.ones_like(trust)[None]]
    )
    slopes = radius * fixed.grid.gradient(fixed.values)[..., used]
    jacobian = (slopes[:, None] * local[:, None]).flatten(0, 1)
    for step in range(_STEPS):
        values, weight = moving.at(_moved(poses, positions))
        weight = weight * trust
        weighted = weight * target
        gain = (weighted * values).sum(2, True) / (weighted * target).sum(2, True).clamp_min(1e-9)
        residual = weight * (values - gain * target) / gain.clamp_min(0.4)
        gradient = torch.einsum("kcn,cpn->pk", jacobian, residual).double().cpu()
        if step % 4 == 0:
            scaled = (jacobian * weight[:, None, None]).flatten(2)
            hessian = (scaled @ jacobian.flatten(1).T).double().cpu()
        change = _step(hessian, gradient, poses)
        poses = poses @ frame @ torch.matrix_exp(change) @ frame.inverse()
        if change.abs().max() * radius < 0.01 * fixed.grid.voxel_size:
            break
    return poses


def _step(hessian: Tensor, gradient: Tensor, poses: Tensor) -> Tensor:
    """The generator (poses, 4, 4) that best lowers the cost plus a penalty on uneven strain."""
    basis = torch.eye(12, dtype=torch.float64).view(12, 3, 4)[..., :3]
    strain = _uneven(basis + basis.mT).flatten(1) / 2
    metric = poses[:, :3, :3].mT @ poses[:, :3, :3]
    present = _uneven(metric / metric.det().pow(1 / 3)[:, None, None]).flatten(1) / 2
    size = hessian.diagonal(dim1=1, dim2=2).mean(1)[:, None] + 1e-9
    damping = _STIFFNESS * strain @ strain.T + 0.01 * torch.eye(12)
    change = -torch.linalg.solve(
        hessian + size[..., None] * damping, gradient + size * _STIFFNESS * present @ strain.T
    )
    change = change / (change.abs().amax(1, keepdim=True) / 0.2).clamp_min(1)
    return torch.nn.functional.pad(change.view(-1, 3, 4), (0, 0, 0, 1))


def _uneven(matrices: Tensor) -> Tensor:
    return matrices - matrices.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] * torch.eye(3)
