"""The built-in correction against DIPY's `motion_correction`, on heads whose motion is known."""

from collections.abc import Iterator

import nibabel as nib
import numpy as np
import torch
from dipy.align import motion_correction
from dipy.core.gradients import gradient_table

from benchmarks.harness import Row, measure
from bids_odfglow.diffusion.correction import correct
from bids_odfglow.diffusion.correction.chain import estimate
from bids_odfglow.diffusion.series import Series
from tests import moving_head

CPU = torch.device("cpu")


def run(long: bool) -> Iterator[Row]:
    yield _compare("1x0,12x3000", 3.0)
    if long:
        yield _compare("3x0,20x1000,30x3000", 2.5)


def _compare(protocol: str, voxel_mm: float) -> Row:
    clean, brain = moving_head.phantom(protocol, voxel_mm, seed=21)
    truth = moving_head.draw_truth(clean.table, seed=21)
    scan = moving_head.noisy(moving_head.shaken(clean, truth), seed=21)
    ours = measure(lambda: correct([scan], [], CPU), repeats=2)
    theirs = measure(lambda: _dipy(scan))

    found = estimate([scan], [], CPU)
    assert not isinstance(found, str)
    error = np.median(moving_head.residual_voxels(found.runs[0], truth, scan, brain)[1:])
    peer_error = np.median(_residual_voxels(theirs.value, truth, scan, brain)[1:])
    return Row(
        work=f"Motion and eddy correction, {' x '.join(map(str, scan.signal.shape))}",
        peer="DIPY motion_correction",
        seconds=ours.seconds,
        peer_seconds=theirs.seconds,
        goal=10,
        peak_gib=ours.peak_gib,
        agrees=bool(error <= min(peer_error, 0.25)),
        note=f"median residual displacement {error:.2f} voxels; DIPY's {peer_error:.2f}",
    )


def _dipy(scan: Series) -> np.ndarray:
    """The affines (4, 4, volumes) from the reference to each volume, by DIPY's defaults."""
    table = gradient_table(scan.table.bvals, bvecs=scan.table.directions)
    image = nib.Nifti1Image(scan.signal.numpy(), scan.affine)
    return motion_correction(image, table, affine=scan.affine)[1]


def _residual_voxels(
    affines: np.ndarray, truth: moving_head.Truth, scan: Series, brain: torch.Tensor
) -> np.ndarray:
    points = moving_head.centred_points(brain.shape, scan.affine)[brain.numpy()][::7]
    centre = nib.affines.apply_affine(scan.affine, (np.array(brain.shape) - 1) / 2)
    phase = moving_head.phase_of(scan)
    misses = [
        nib.affines.apply_affine(affine, points + centre) - centre - truth.seen(v, points, phase)
        for v, affine in enumerate(np.moveaxis(affines, -1, 0))
    ]
    return np.linalg.norm(misses, axis=-1) / nib.affines.voxel_sizes(scan.affine).mean()
