"""Aligning the volumes of one shell of one run with each other, by Gauss-Newton steps."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.correction.head import Head, sandwich
from bids_odfglow.diffusion.correction.prediction import (
    fit_covariance,
    left_out_residuals,
    mean_covariance,
)
from bids_odfglow.diffusion.correction.sampling import Grid, blurred
from bids_odfglow.diffusion.correction.warps import (
    MONOMIALS,
    RIGID,
    Warps,
    rigid,
    rigid_derivatives,
    rigid_parameters,
    rigid_size,
    terms,
)
from bids_odfglow.diffusion.gradients import Floats, Indices

MIN_EDDY_VOLUMES = 6
_NEGLIGIBLE_EDDY_VOXELS = 0.05
_FEW = 1500
_MAX_SAMPLES = 2**21
_TETRAHEDRON = ((1.0, 1.0, 1.0), (1.0, -1.0, -1.0), (-1.0, 1.0, -1.0), (-1.0, -1.0, 1.0))


@dataclass(frozen=True, eq=False)
class Shell:
    """The volumes of a run that share a contrast: one b-value's, or the b0s."""

    warps: Warps
    volumes: Indices

    @classmethod
    def all_of(cls, warps: Warps) -> list["Shell"]:
        table = warps.stack.series.table
        return [cls(warps, v) for v in (np.flatnonzero(table.b0), *table.shells()) if len(v)]

    @property
    def bval(self) -> float:
        """Zero for the b0s."""
        table = self.warps.stack.series.table[self.volumes]
        return float((table.bvals * table.weighted).mean())

    @property
    def has_eddy(self) -> bool:
        known = self.warps.stack.phase_axis is not None
        return known and self.bval > 0 and len(self.volumes) >= MIN_EDDY_VOLUMES

    def move(self, steps: Floats) -> None:
        """Compose the poses with rigid steps (6,) or (volumes, 6) of the reference."""
        self.warps.poses[self.volumes] @= rigid(steps)


def align_volumes(shell: Shell, head: Head, start: Floats) -> None:
    """Align a shell's volumes around the pose `start`, leaving those that did not measurably move.

    The mean of the other volumes has the longest reach, so it is the first target. Their
    prediction for the volume's own direction is more exact, and is the last.
    """
    warps, volumes = shell.warps, shell.volumes
    if len(volumes) < 2:
        return
    warps.poses[volumes], warps.eddy[volumes] = start, 0
    coarse = _Level.of(shell, head, head.coarse_mm, _FEW)
    for _ in range(4):
        if coarse.descend(predict=False, eddy=False).furthest_mm < 0.2 * head.coarse_mm:
            break
    fine = _Level.of(shell, head, head.fine_mm, head.count)
    # Tracts brighten and darken broad regions with direction, so only fine detail is compared.
    for image in fine.images:
        image -= blurred(image, fine.grid, 2 * head.fine_mm)
    fit = fine.descend(predict=False, eddy=shell.has_eddy)
    error_mm = rigid_size(fit.errors[:RIGID])
    if shell.bval > 0 and head.measurable(rigid_size(_motion(shell, start)), error_mm).any():
        fine.descend(predict=True, eddy=shell.has_eddy)
    if shell.has_eddy:
        _pool_eddy(shell, fit)
        shifts = terms(head.points[:_FEW]).cpu().numpy() @ warps.eddy[volumes].T
        if np.sqrt((shifts**2).mean(0)).max() < _NEGLIGIBLE_EDDY_VOXELS * head.grid.voxel_mm:
            warps.eddy[volumes] = 0
    motion = _motion(shell, start)
    motion[~head.measurable(rigid_size(motion), error_mm)] = 0
    warps.poses[volumes] = start @ rigid(motion)


def _motion(shell: Shell, start: Floats) -> Floats:
    """Rigid parameters (volumes, 6) against the first b0, or a weighted shell's usual pose."""
    poses = np.linalg.inv(start) @ shell.warps.poses[shell.volumes]
    usual = rigid(np.median(rigid_parameters(poses), 0)) if shell.bval > 0 else poses[0]
    return rigid_parameters(poses @ np.linalg.inv(usual))


@dataclass(frozen=True, eq=False)
class _Fit:
    """How far a descent moved any volume, and a typical one's standard errors and normal matrix."""

    furthest_mm: float
    errors: Floats
    normal: Floats


@dataclass(frozen=True, eq=False)
class _Level:
    """A shell's images at one blur, and the points at which they are compared."""

    shell: Shell
    head: Head
    images: Tensor
    grid: Grid
    points: Tensor

    @classmethod
    def of(cls, shell: Shell, head: Head, sigma_mm: float, count: int) -> "_Level":
        images, grid = shell.warps.stack.smoothed(shell.volumes.tolist(), sigma_mm)
        points = head.points[: min(count, _MAX_SAMPLES // len(shell.volumes))]
        return cls(shell, head, images, grid, points)

    def sample(self, at: Tensor) -> tuple[Tensor, Tensor]:
        return self.shell.warps.sample(self.shell.volumes, self.images, self.grid, at)

    def gradients(self) -> Tensor:
        """(volumes, points, 3) a millimetre, from the corners of a small tetrahedron."""
        corners = self.points.new_tensor(_TETRAHEDRON) * self.grid.voxel_mm / 4
        values = [self.sample(terms(self.points + c, self.head.field))[0] for c in corners]
        return torch.stack(values, -1) @ (corners / corners.square().sum(0))

    def descend(self, predict: bool, eddy: bool) -> _Fit:
        """Take steps along fixed derivatives, which come from the targets and so share no noise
        with the volumes.
        """
        warps, volumes = self.shell.warps, self.shell.volumes
        at = terms(self.points, self.head.field)
        signal, inside = self.sample(at)
        covariance = mean_covariance(len(volumes))
        if predict:
            covariance = fit_covariance(warps.directions(volumes), signal)
        leave_out = left_out_residuals(covariance)
        # All volumes step at once, and would overshoot each other's targets.
        relaxation = 1 / np.linalg.eigvals(leave_out).real.max()
        to_residuals = signal.new_tensor(leave_out)
        residuals = to_residuals @ signal

        gradients = self.gradients()
        gradients -= (to_residuals @ gradients.flatten(1)).view_as(gradients)
        columns = [rigid_derivatives(self.points, gradients)]
        if eddy:
            phase = warps.stack.phase_direction @ warps.poses[volumes[0], :3, :3]
            columns.append((gradients @ at.new_tensor(phase))[..., None] * at[:, 1:MONOMIALS])
        # The last parameter is the volume's brightness, which is fitted and then forgotten.
        derivatives = torch.cat([*columns, (signal - residuals)[..., None]], -1)
        weighted = derivatives * _weights(residuals, inside, signal)[..., None]
        normal = (weighted.mT @ derivatives).double().cpu().numpy()
        inverse = np.linalg.inv(normal + _damping(normal))

        total = np.zeros((len(volumes), RIGID))
        for _ in range(4):
            pull = (residuals[:, None] @ weighted).mT.double().cpu().numpy()
            steps = -relaxation * (inverse @ pull)[:, :-1, 0]
            steps -= np.median(steps, 0)
            self.shell.move(steps[:, :RIGID])
            if eddy:
                warps.eddy[volumes, 1:] += steps[:, RIGID:]
            total += steps[:, :RIGID]
            residuals = to_residuals @ self.sample(at)[0]
            if rigid_size(steps).max() < 0.03 * self.grid.voxel_mm:
                break
        variances = sandwich(self.points, weighted, residuals, inverse)
        errors = np.sqrt(np.median(variances, 0))[:-1]
        return _Fit(rigid_size(total).max(), errors, (normal + _damping(normal)).mean(0)[:-1, :-1])


def _weights(residuals: Tensor, inside: Tensor, signal: Tensor) -> Tensor:
    """Less for points where volumes disagree anyway, as in tracts, and for stray values."""
    squares = residuals.square()
    spread = squares.mean(0)
    typical = spread.median() + (1e-2 * signal.std()) ** 2 + 1e-20
    variance = spread + typical if len(residuals) > 4 else 2 * typical
    return inside * inside.mean(0).square() / (variance + squares / 4)


def _damping(normal: Floats) -> Floats:
    """A prior of 10 mm, which holds what the images leave open."""
    return np.eye(normal.shape[-1]) / 10.0**2


def _pool_eddy(shell: Shell, fit: _Fit) -> None:
    """Keep what stands out of the noise in the eddy-current terms (James and Stein 1961).

    Eddy currents grow in proportion to the gradient. That pools the volumes, and gives the
    distortion that they all share, which comparing them with each other cannot show.
    """
    warps, volumes = shell.warps, shell.volumes
    errors = fit.errors[RIGID:]
    directions = warps.stack.series.table.directions[volumes]
    centred = directions - directions.mean(0)
    eddy = warps.eddy[volumes, 1:] - warps.eddy[volumes, 1:].mean(0)
    slopes = np.linalg.lstsq(centred, eddy, rcond=0.05)[0]
    rest = eddy - centred @ slopes
    scatter = np.maximum((rest**2).sum(0) / (len(volumes) - 4), errors**2)
    kept_slopes = _kept(centred @ slopes, 3 * scatter)
    kept_rest = _kept(rest, (len(volumes) - 4) * errors**2)
    slopes *= np.maximum(kept_slopes, kept_rest)
    pooled = centred @ slopes + rest * kept_rest
    warps.eddy[volumes, 1:] = pooled + directions.mean(0) @ slopes * kept_slopes
    # The poses had made up for some of what was dropped.
    coupling = np.linalg.solve(fit.normal[:RIGID, :RIGID], fit.normal[:RIGID, RIGID:])
    shell.move((eddy - pooled) @ coupling.T)

    # A shift along the phase encoding that follows the gradient is no motion of the head.
    phase = warps.stack.phase_direction
    shifts = warps.poses[volumes, :3, 3] @ phase
    shifts -= shifts.mean()
    slope = np.linalg.lstsq(centred, shifts, rcond=0.05)[0]
    scatter = ((shifts - centred @ slope) ** 2).sum() / (len(volumes) - 4)
    slope *= _kept(centred @ slope, 3 * scatter)
    warps.eddy[volumes, 0] = directions @ slope
    warps.poses[volumes, :3, 3] -= np.outer(centred @ slope, phase)


def _kept(values: Floats, noise: Floats) -> Floats:
    """The share to keep of each column, given the sum of squares that noise would give it."""
    return np.asarray(np.clip(1 - (3 * noise / ((values**2).sum(0) + 1e-30)) ** 2, 0, 1))
