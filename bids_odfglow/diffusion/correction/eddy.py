"""Pooling the eddy-current terms of a shell's volumes.

Eddy currents grow in proportion to the gradient. That steadies each volume's estimate, and gives
the distortion that all volumes share, which comparing them with each other cannot show.
"""

import numpy as np

from bids_odfglow.diffusion.correction.head import Head
from bids_odfglow.diffusion.correction.shell import Shell
from bids_odfglow.diffusion.correction.warps import RIGID, terms
from bids_odfglow.diffusion.gradients import Floats

_NEGLIGIBLE_VOXELS = 0.05


def pool_eddy_currents(shell: Shell, head: Head, errors: Floats, normal: Floats) -> None:
    """Keep what stands out of the terms' standard `errors`, given the fit's `normal` matrix."""
    warps, volumes = shell.warps, shell.volumes
    directions = warps.stack.series.table.directions[volumes]
    centred, freedom = directions - directions.mean(0), len(volumes) - 4
    eddy = warps.eddy[volumes, 1:] - warps.eddy[volumes, 1:].mean(0)
    slopes, rest, sure = _regress(centred, eddy, errors)
    kept = _kept(rest, freedom * errors**2)
    pooled = centred @ slopes * np.maximum(sure, kept) + rest * kept
    warps.eddy[volumes, 1:] = pooled + directions.mean(0) @ slopes * sure
    # The poses had made up for some of what was dropped.
    coupling = np.linalg.solve(normal[:RIGID, :RIGID], normal[:RIGID, RIGID:])
    shell.move((eddy - pooled) @ coupling.T)

    # A shift along the phase encoding that follows the gradient is no motion of the head.
    phase = warps.stack.phase_direction
    shifts = warps.poses[volumes, :3, 3] @ phase
    slopes, _, sure = _regress(centred, shifts - shifts.mean(), np.zeros(()))
    warps.eddy[volumes, 0] = directions @ slopes * sure
    warps.poses[volumes, :3, 3] -= np.outer(centred @ slopes * sure, phase)

    shifts = terms(head.points[:1000]).cpu().numpy() @ warps.eddy[volumes].T
    if np.sqrt((shifts**2).mean(0)).mean() < _NEGLIGIBLE_VOXELS * head.grid.voxel_size:
        warps.eddy[volumes] = 0


def _regress(directions: Floats, values: Floats, errors: Floats) -> tuple[Floats, Floats, Floats]:
    """Slopes of centred values on centred directions, what they leave, and their share to keep."""
    slopes = np.linalg.lstsq(directions, values, rcond=0.05)[0]
    rest = values - directions @ slopes
    scatter = np.maximum((rest**2).sum(0) / (len(values) - 4), errors**2)
    return np.asarray(slopes, dtype=np.float64), rest, _kept(directions @ slopes, 3 * scatter)


def _kept(values: Floats, noise: Floats) -> Floats:
    """Each column's share to keep: none up to three times the sum of squares of its noise."""
    return np.asarray(np.clip(1 - (3 * noise / ((values**2).sum(0) + 1e-30)) ** 2, 0, 1))
