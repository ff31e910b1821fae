"""The order of work: runs, the field, volumes, slices, shells, and then one resampling."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from bids_odfglow.diffusion.correction import dropout, results
from bids_odfglow.diffusion.correction.contrasts import (
    CONTRAST_ERROR_VOXELS,
    WeightedImage,
    register,
)
from bids_odfglow.diffusion.correction.head import MIN_POINTS, Head
from bids_odfglow.diffusion.correction.resampling import resample
from bids_odfglow.diffusion.correction.results import Confounds, Corrected
from bids_odfglow.diffusion.correction.shell import MIN_VOLUMES, Shell
from bids_odfglow.diffusion.correction.stack import Stack
from bids_odfglow.diffusion.correction.susceptibility import estimate_field, reverse_pair
from bids_odfglow.diffusion.correction.volumes import align_volumes
from bids_odfglow.diffusion.correction.warps import RADIUS_MM, Warps, rigid_parameters, terms
from bids_odfglow.diffusion.gradients import Indices
from bids_odfglow.diffusion.series import Series

MIN_SLICES = 8
MIN_HEAD_MM = 80


@dataclass(frozen=True, eq=False)
class Estimate:
    """All that is known before resampling. Replaced slices are patches on each run's stack."""

    runs: list[Warps]
    head: Head
    shells: list[Shell]
    outlier_slices: Indices

    @property
    def confounds(self) -> Confounds:
        motion = rigid_parameters(np.concatenate([warps.poses for warps in self.runs]))
        return Confounds(motion[:, :3], motion[:, 3:] / RADIUS_MM, self.outlier_slices)


def correct(runs: Sequence[Series], reverse: Sequence[Series], device: torch.device) -> Corrected:
    """Correct and join the runs of a session, as far as their metadata allows.

    `reverse` runs serve only to estimate the susceptibility field. The result is on the CPU.
    """
    found = estimate(runs, reverse, device)
    if isinstance(found, str):
        joined = join_runs(runs, device)
        return replace(joined, notes=(f"The scan was not corrected: {found}.", *joined.notes))
    series, notes = resample(found.runs, found.head)
    applied, weighted = [results.MOTION], [shell for shell in found.shells if shell.bval > 0]
    few = [not shell.is_full for shell in weighted]
    if any(shell.has_eddy for shell in weighted):
        applied.append(results.EDDY_CURRENTS)
    if any(run.encoding.axis is None for run in runs):
        notes.append("Eddy currents were not corrected: a sidecar lacks PhaseEncodingDirection.")
    if not all(few):
        applied.append(results.DROPOUT)
    if any(few):
        notes.append(
            f"Eddy currents and slice dropout were not corrected in {sum(few)} of {len(few)} "
            f"shells, which have fewer than {MIN_VOLUMES} volumes in their run."
        )
    if isinstance(pair := reverse_pair(runs, reverse), str):
        notes.append(pair)
    else:
        applied.append(results.SUSCEPTIBILITY)
    return Corrected(series, found.confounds, tuple(notes), tuple(applied))


def join_runs(runs: Sequence[Series], device: torch.device) -> Corrected:
    """Join runs after moving each as a whole onto the first. A single run is returned as it is."""
    if len(runs) == 1:
        return Corrected(runs[0])
    stacks, head = _stack(runs, device)
    reason = why_unregistrable(runs) or _why_no_head(head)
    placed = [Warps.at(stack, np.eye(4)) for stack in stacks] if reason else _place(stacks, head)
    series, notes = resample(placed, head)
    if reason:
        notes.append(f"The runs were joined by their headers, without alignment: {reason}.")
    return Corrected(series, None, tuple(notes), () if reason else (results.BETWEEN_RUNS,))


def estimate(
    runs: Sequence[Series], reverse: Sequence[Series], device: torch.device
) -> Estimate | str:
    """Every volume's warp and outliers or, in words, why they cannot be found."""
    if reason := why_unregistrable(runs):
        return reason
    pair = reverse_pair(runs, reverse)
    stacks, head = _stack(runs if isinstance(pair, str) else [*runs, *reverse], device)
    if reason := _why_no_head(head):
        return reason
    placed = _place(stacks, head)
    if not isinstance(pair, str):
        head = replace(head, field=estimate_field(placed[pair[0]], placed[pair[1]], head))
    del placed[len(runs) :]
    by_run = [Shell.all_of(warps) for warps in placed]
    outliers = np.concatenate([_align_run(shells, head) for shells in by_run])
    shells = [shell for shells in by_run for shell in shells]
    _align_shells(shells, head)
    return Estimate(placed, head, shells, outliers)


def why_unregistrable(runs: Sequence[Series]) -> str | None:
    slices = min(min(run.signal.shape[:3]) for run in runs)
    if slices < MIN_SLICES:
        return f"registration needs {MIN_SLICES} slices, and the image has {slices}"
    return None


def _why_no_head(head: Head) -> str | None:
    if len(head.points) < MIN_POINTS:
        return "the image shows no head to register"
    if (head.points.amax(0) - head.points.amin(0)).max() < MIN_HEAD_MM:
        return f"the correction is for human heads, and the image shows under {MIN_HEAD_MM} mm"
    return None


def _stack(runs: Sequence[Series], device: torch.device) -> tuple[list[Stack], Head]:
    centre = (runs[0].affine @ [*(np.array(runs[0].signal.shape[:3]) - 1) / 2, 1])[:3]
    stacks = [Stack.of(run, centre, device) for run in runs]
    return stacks, Head.of(stacks[0])


def _place(stacks: list[Stack], head: Head) -> list[Warps]:
    """Give each run the one pose that brings it onto the first."""
    fixed, *moving = (WeightedImage(s.mean_b0(), s.measured.float(), s.grid) for s in stacks)
    placed = [Warps.at(stacks[0], np.eye(4))]
    for stack, picture in zip(stacks[1:], moving, strict=True):
        same = bool(stack.series.table.b0.any() and stacks[0].series.table.b0.any())
        placed.append(Warps.at(stack, register(fixed, picture, head, same)))
    return placed


def _align_run(shells: list[Shell], head: Head) -> Indices:
    """Align each shell within itself, and count the slices replaced in each volume."""
    warps = shells[0].warps
    start, outliers = warps.poses[0].copy(), np.zeros(len(warps.stack), np.intp)
    for shell in shells:
        align_volumes(shell, head, start)
    full = [shell for shell in shells if shell.is_full]
    for shell, counts in zip(
        full, dropout.replace_dropout(full, head) if full else [], strict=True
    ):
        outliers[shell.volumes] = counts
        if counts.any():
            align_volumes(shell, head, start)
    return outliers


def _align_shells(shells: list[Shell], head: Head) -> None:
    """Register each shell's mean to that of the nearest b-value among those before it."""
    done = [(shells[0].bval, _mean(shells[0], head))]
    for shell in shells[1:]:
        bval, fixed = min(done, key=lambda entry: abs(entry[0] ** 0.5 - shell.bval**0.5))
        same, moving = abs(bval - shell.bval) <= 0.05 * bval, _mean(shell, head)
        restless = shell.scatter_mm > CONTRAST_ERROR_VOXELS * head.grid.voxel_size
        pose = register(fixed, moving, head, same, restless)
        shell.move(rigid_parameters(pose))
        if not same:
            done.append((shell.bval, moving.moved(pose)))


def _mean(shell: Shell, head: Head) -> WeightedImage:
    stack, grid = shell.warps.stack, head.grid.thinned(2.0)
    at = terms(grid.points(stack.device).flatten(0, 2), head.field)
    total, measured = torch.zeros(2, len(at), device=stack.device)
    for volume in shell.volumes:
        image = stack.image(volume)[None]
        values, inside = shell.warps.sample(np.array([volume]), image, stack.grid, at)
        total += values[0]
        measured += inside[0]
    count = len(shell.volumes)
    return WeightedImage(total.view(grid.shape) / count, measured.view(grid.shape) / count, grid)
