"""A scan as FSL's topup and eddy want it, and their results as we do."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation
from torch import Tensor

from bids_odfglow.diffusion.correction import Confounds, Corrected, join_runs, results
from bids_odfglow.diffusion.correction.chain import why_unregistrable
from bids_odfglow.diffusion.correction.susceptibility import reverse_pair
from bids_odfglow.diffusion.gradients import Floats, GradientTable, Indices, bvec_axes
from bids_odfglow.diffusion.grids import Grid
from bids_odfglow.diffusion.mask import brain_mask
from bids_odfglow.diffusion.series import Series
from bids_odfglow.diffusion.storage import Reordering, empty_image
from bids_odfglow.errors import DataError
from bids_odfglow.geometry.symmetries import voxel_axes

_READOUT_SECONDS = (0.01, 0.2)
_B0S_A_RUN = 3
_MAX_TILT_DEGREES = 10.0
_MAX_SHELLS = 8
"""More suggest a grid or a ramp of b-values, which `--data_is_shelled` would misdescribe."""


def why_not_fsl(runs: Sequence[Series], reverse: Sequence[Series]) -> str | None:
    """What keeps eddy from a scan, if anything does."""
    used = _used(runs, reverse)
    if any(run.encoding.axis is None for run in runs):
        return "eddy needs the phase-encoding axis, which a sidecar lacks"
    if len(runs) > 1 and any(run.encoding.polarity is None for run in runs):
        return "eddy needs each run's phase-encoding polarity, which a sidecar lacks"
    if len({series.encoding.axis for series in used}) == 3:
        return "eddy takes phase encoding along two axes at most"
    tilts = [(voxel_axes(s.affine).T @ voxel_axes(runs[0].affine)).diagonal().min() for s in used]
    if min(tilts) < np.cos(np.radians(_MAX_TILT_DEGREES)):
        return "eddy needs one grid, and the runs' slabs are tilted against each other"
    with_b0s = {series.encoding for series in used if series.table.b0.any()}
    if any(run.encoding not in with_b0s for run in runs):
        return "eddy needs a b0 with each run's phase encoding"
    if len(GradientTable.joined([run.table for run in runs]).shells()) > _MAX_SHELLS:
        return f"eddy needs a few shells, and the b-values lie on more than {_MAX_SHELLS}"
    return why_unregistrable(runs)


class FslLayout:
    """A scan on one left-handed grid, with a b0 first, since both programs refer all to that."""

    def __init__(
        self, runs: Sequence[Series], reverse: Sequence[Series], device: torch.device
    ) -> None:
        first, used, pair = runs[0], _used(runs, reverse), reverse_pair(runs, reverse)
        self._used, self._moved = used, [_on_grid(series, first, device) for series in used]
        self._reordering = _fsl_order(used)
        self.shape = self._reordering.shape(first.signal.shape)
        self.affine = self._reordering.affine(first.affine, first.signal.shape)
        self.has_field = not isinstance(pair, str)
        self._notes = [pair] if isinstance(pair, str) else []
        if any(new is not old for new, old in zip(self._moved, used, strict=True)):
            self._notes.append("Runs on other grids were resampled onto the first's before eddy.")

        table = GradientTable.joined([series.table for series in self._moved[: len(runs)]])
        self._order = np.argsort(np.arange(len(table)) != table.b0.argmax(), kind="stable")
        self.table = table[self._order]
        # Each as a run and a volume within it.
        volumes = [(run, v) for run, series in enumerate(runs) for v in range(len(series.table))]
        self._volumes = [volumes[index] for index in self._order]
        self._b0s = [
            (run, int(volume))
            for run, series in enumerate(used)
            for volume in np.flatnonzero(series.table.b0)[:_B0S_A_RUN]
        ]

    def signal_and_mask(self) -> tuple[Tensor, Tensor]:
        """The mask picks the voxels that eddy learns from, and must hold the undistorted brain."""
        signal = self._stacked(self._volumes)
        mask = brain_mask(Series(signal, self.affine, self.table)).numpy()
        return signal, torch.from_numpy(ndimage.binary_dilation(mask))

    def b0s(self) -> Tensor:
        return self._stacked(self._b0s)

    def acqp_and_index(self) -> tuple[Floats, Indices]:
        """A row of `acqp` for each of `b0s`, and each volume's row among them, from 1."""
        owners = [run for run, _ in self._b0s]
        encodings = [self._used[run].encoding for run in owners]
        rows = [
            owners.index(run) if run in owners else encodings.index(self._used[run].encoding)
            for run, _ in self._volumes
        ]
        return _acquisition_rows(self._used, self._reordering)[owners], np.array(rows) + 1

    def corrected(
        self, volumes: Iterable[Tensor], bvecs: Floats, parameters: Floats, outliers: Floats
    ) -> Corrected:
        """eddy's results, each with a row a volume, in the scan's own order of axes and volumes."""
        first, back = self._used[0], np.argsort(self._order)
        table, axes, motion = self.table[back], bvec_axes(self.affine), parameters[back]
        vectors = (bvecs[back] @ axes.T)[table.weighted]
        directions = np.zeros((len(table), 3))
        directions[table.weighted] = vectors / np.linalg.norm(vectors, axis=1)[:, None]
        if not (np.isfinite(directions).all() and np.isfinite(motion).all()):
            raise DataError("eddy's estimates are not finite; try --correction builtin")
        # FSL rotates clockwise, Rx Ry Rz, about the image's centre and along the vectors' axes.
        rotations = axes @ Rotation.from_euler("XYZ", -motion[:, 3:6]).as_matrix() @ axes.T
        confounds = Confounds(
            translations=motion[:, :3] @ axes.T,
            rotations=Rotation.from_matrix(rotations).as_rotvec(),
            outlier_slices=np.count_nonzero(outliers[back], axis=1),
        )
        signal, restore = (
            empty_image(first.signal.shape[:3], len(table)),
            self._reordering.inverse(),
        )
        for place, volume in zip(self._order, volumes, strict=True):
            signal[..., place] = restore.values(volume.nan_to_num_(0.0, 0.0, 0.0).clamp_min_(0))
        applied = [results.MOTION, results.EDDY_CURRENTS, results.DROPOUT]
        if self.has_field:
            applied.append(results.SUSCEPTIBILITY)
        series = Series(signal, first.affine, replace(table, directions=directions))
        return Corrected(series, confounds, tuple(self._notes), tuple(applied))

    def _stacked(self, picks: Sequence[tuple[int, int]]) -> Tensor:
        signal = empty_image(self.shape, len(picks))
        for place, (run, volume) in zip(signal.unbind(-1), picks, strict=True):
            place.copy_(self._reordering.values(self._moved[run].signal[..., volume]))
        return signal


def _used(runs: Sequence[Series], reverse: Sequence[Series]) -> list[Series]:
    """The runs and, if they help to give a field, the reverse phase-encoded runs."""
    if isinstance(reverse_pair(runs, reverse), str):
        return list(runs)
    return [*runs, *(s for s in reverse if s.shift_per_hertz is not None)]


def _on_grid(series: Series, first: Series, device: torch.device) -> Series:
    if Grid(series.signal.shape[:3], series.affine).matches(
        Grid(first.signal.shape[:3], first.affine)
    ):
        return series
    lead = [int(first.table.b0.argmax())]
    target = replace(first, signal=first.signal[..., lead], table=first.table[lead])
    joined = join_runs([target, series], device).series
    return replace(joined, signal=joined.signal[..., 1:], table=joined.table[1:])


def _fsl_order(used: Sequence[Series]) -> Reordering:
    """FSL refuses phase encoding along the third axis, and mirrors a right-handed image."""
    encoded = {series.encoding.axis for series in used}
    last = max(axis for axis in range(3) if axis not in encoded)
    order = (*(axis for axis in range(3) if axis != last), last)
    return Reordering(order, (0,) if np.linalg.det(used[0].affine[:3, order]) > 0 else ())


def _acquisition_rows(used: Sequence[Series], reordering: Reordering) -> Floats:
    """Each run's line of `acqp`: the direction of phase encoding, and the readout time.

    Only ratios of readout times affect the images, so they are scaled into the range that eddy
    accepts. Without a field neither they nor a lone run's polarity do, and any value serves.
    """
    rows = np.zeros((len(used), 4))
    for row, series in zip(rows, used, strict=True):
        encoding = reordering.encoding(series.encoding)
        row[encoding.axis] = encoding.polarity or 1
        # In voxels of the first run's grid.
        sizes = [np.linalg.norm(s.affine[:3, series.encoding.axis]) for s in (series, used[0])]
        row[3] = (encoding.readout_seconds or 0.05) * sizes[0] / sizes[1]
    shortest, longest = _READOUT_SECONDS
    if rows[:, 3].min() < shortest or rows[:, 3].max() > longest:
        rows[:, 3] = np.maximum(rows[:, 3] * longest / rows[:, 3].max(), shortest)
    return rows
