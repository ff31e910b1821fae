"""The files that FSL's topup and eddy read, and those that they write."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from bids_odfglow.diffusion.correction import Confounds, Corrected, join_runs, results
from bids_odfglow.diffusion.correction.chain import why_unregistrable
from bids_odfglow.diffusion.correction.susceptibility import reverse_pair
from bids_odfglow.diffusion.gradients import Floats, GradientTable, Indices, bvec_axes
from bids_odfglow.diffusion.mask import brain_mask
from bids_odfglow.diffusion.series import Series
from bids_odfglow.diffusion.storage import Reordering
from bids_odfglow.errors import DataError
from bids_odfglow.geometry.symmetries import voxel_axes
from bids_odfglow.io.formats.gradients import write_table
from bids_odfglow.io.formats.images import empty_image, read_header, read_volumes, write_image

# Relative to the scratch folder, whose path FSL must never see: it may hold spaces.
DWI, BVAL, BVEC, MASK, B0S = "dwi.nii.gz", "dwi.bval", "dwi.bvec", "mask.nii.gz", "b0s.nii.gz"
ACQP, INDEX, TOPUP, EDDY = "acqp.txt", "index.txt", "topup", "eddy"

_READOUT_SECONDS = (0.01, 0.2)
_B0S_A_RUN = 3
_MAX_TILT_DEGREES = 10.0
_MAX_SHELLS = 8
"""More suggest a grid or a ramp of b-values, which `--data_is_shelled` would misdescribe."""


@dataclass(frozen=True, eq=False)
class Staged:
    """How a scan was laid out for FSL."""

    folder: Path
    reordering: Reordering
    shape: tuple[int, ...]
    affine: Floats
    """Of the staged images."""
    volumes: Indices
    """Which volume of the scan each staged one is."""
    table: GradientTable
    """In the scan's order."""
    has_field: bool
    notes: tuple[str, ...]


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


def stage(
    runs: Sequence[Series], reverse: Sequence[Series], folder: Path, device: torch.device
) -> Staged:
    """Write the inputs of eddy and, if there is a reverse phase-encoded pair, of topup."""
    first, used, pair = runs[0], _used(runs, reverse), reverse_pair(runs, reverse)
    has_field = not isinstance(pair, str)
    notes = [pair] if isinstance(pair, str) else []
    moved = [_on_grid(series, first, device) for series in used]
    if any(new is not old for new, old in zip(moved, used, strict=True)):
        notes.append("Runs on other grids were resampled onto the first's before eddy.")
    reordering = _fsl_order(used)
    affine = reordering.affine(first.affine, first.signal.shape)
    shape = reordering.shape(first.signal.shape)

    def write(name: str, picks: Sequence[tuple[int, int]]) -> torch.Tensor:
        signal = empty_image(shape, len(picks))
        for place, (run, volume) in zip(signal.unbind(-1), picks, strict=True):
            place.copy_(reordering.values(moved[run].signal[..., volume]))
        write_image(folder / name, signal, affine)
        return signal

    # Both programs refer all to their first volume, so that must be the same b0.
    table = GradientTable.joined([series.table for series in moved[: len(runs)]])
    volumes = np.argsort(np.arange(len(table)) != table.b0.argmax(), kind="stable")
    sources = [(run, v) for run, series in enumerate(runs) for v in range(len(series.table))]
    signal = write(DWI, [sources[volume] for volume in volumes])
    write_table(folder / BVAL, folder / BVEC, table[volumes], affine)
    # The mask only picks the voxels that eddy learns from, and must hold the undistorted brain.
    mask = brain_mask(Series(signal, affine, table[volumes])).numpy()
    write_image(folder / MASK, torch.from_numpy(ndimage.binary_dilation(mask)), affine)

    b0s = [(run, v) for run, s in enumerate(used) for v in np.flatnonzero(s.table.b0)[:_B0S_A_RUN]]
    if has_field:
        write(B0S, b0s)
    owners = [run for run, _ in b0s]
    np.savetxt(folder / ACQP, _acquisition_rows(used, reordering)[owners], fmt="%d %d %d %.6f")
    encodings = [used[run].encoding for run in owners]
    rows = [
        owners.index(run) if run in owners else encodings.index(used[run].encoding)
        for run, _ in sources
    ]
    np.savetxt(folder / INDEX, np.array(rows)[None, volumes] + 1, fmt="%d")
    return Staged(folder, reordering, shape, affine, volumes, table, has_field, tuple(notes))


def collect(staged: Staged, first: Series) -> Corrected:
    """Read eddy's results back into the scan's own order of axes and volumes."""
    count, back = len(staged.volumes), np.argsort(staged.volumes)
    image = staged.folder / f"{EDDY}.nii.gz"
    header = read_header(image)
    if (header.shape, header.volumes) != (staged.shape, count):
        raise DataError("eddy wrote an image of another size; try --correction builtin")
    signal, restore = empty_image(first.signal.shape[:3], count), staged.reordering.inverse()
    for place, volume in zip(staged.volumes, read_volumes(image), strict=True):
        signal[..., place] = restore.values(volume.nan_to_num_(0.0, 0.0, 0.0).clamp_min_(0))

    axes = bvec_axes(staged.affine)
    vectors = _read(staged, "rotated_bvecs", 3).T[back] @ axes.T
    weighted, directions = staged.table.weighted, np.zeros((count, 3))
    directions[weighted] = vectors[weighted] / np.linalg.norm(vectors[weighted], axis=1)[:, None]
    motion = _read(staged, "parameters", count)[back]
    if not (np.isfinite(directions).all() and np.isfinite(motion).all()):
        raise DataError("eddy's estimates are not finite; try --correction builtin")
    # FSL rotates clockwise, Rx Ry Rz, about the centre of the image and along the vectors' axes.
    rotations = axes @ Rotation.from_euler("XYZ", -motion[:, 3:6]).as_matrix() @ axes.T
    confounds = Confounds(
        translations=motion[:, :3] @ axes.T,
        rotations=Rotation.from_matrix(rotations).as_rotvec(),
        outlier_slices=np.count_nonzero(_read(staged, "outlier_map", count, 1)[back], axis=1),
    )
    applied = [results.MOTION, results.EDDY_CURRENTS, results.DROPOUT]
    if staged.has_field:
        applied.append(results.SUSCEPTIBILITY)
    series = Series(signal, first.affine, replace(staged.table, directions=directions))
    return Corrected(series, confounds, staged.notes, tuple(applied))


def _used(runs: Sequence[Series], reverse: Sequence[Series]) -> list[Series]:
    """The runs and, if they help to give a field, the reverse phase-encoded runs."""
    if isinstance(reverse_pair(runs, reverse), str):
        return list(runs)
    return [*runs, *(s for s in reverse if s.shift_per_hertz is not None)]


def _on_grid(series: Series, first: Series, device: torch.device) -> Series:
    same_shape = series.signal.shape[:3] == first.signal.shape[:3]
    if same_shape and np.allclose(series.affine, first.affine, atol=1e-3):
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


def _read(staged: Staged, name: str, rows: int, header_lines: int = 0) -> Floats:
    path = staged.folder / f"{EDDY}.eddy_{name}"
    if path.is_file():
        values = np.loadtxt(path, ndmin=2, skiprows=header_lines)
        if len(values) == rows:
            return values
    raise DataError(f"eddy wrote no whole {path.name}; use FSL 6, or --correction builtin")
