import subprocess

import numpy as np
import pytest
import torch
from scipy.linalg import polar
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

from bids_odfglow.diffusion.grids import Grid, transformed
from bids_odfglow.diffusion.registration.resampling import Resampler
from bids_odfglow.geometry.matrices import congruence
from bids_odfglow.geometry.odf import (
    ROOT_SPHERE,
    amplitudes_of_tensor,
    odf_of_root,
    root_of_amplitudes,
    root_of_odf,
)
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.io.formats.images import read_voxels, write_voxels
from bids_odfglow.io.formats.warps import write_deformation

TENSOR = torch.tensor([1.4, 0.3, 0.1, 0.7, -0.1, 0.5]) * 1e-3
SCAN = Grid((16,) * 3, np.array([[0, 0, 3, -22], [-3, 0, 0, 22], [0, 3, 0, -22], [0, 0, 0, 1.0]]))
TEMPLATE = Grid.around(torch.tensor([[-4.0, 4]] * 3), 2, margin=1)
SCAN_MASK, MASK = (torch.ones(grid.shape, dtype=torch.bool) for grid in (SCAN, TEMPLATE))
TURN = Rotation.from_rotvec([0.3, -0.5, 0.4]).as_matrix()


def root(tensors):
    return root_of_amplitudes(amplitudes_of_tensor(tensors))


def deformation(linear):
    matrix = np.eye(4)
    matrix[:3, :3] = linear
    return transformed(matrix, TEMPLATE.positions("cpu"))


def resampler(positions, device="cpu"):
    return Resampler.of_deformation(
        positions.movedim(0, -1).to(device),
        TEMPLATE.affine,
        MASK.to(device),
        SCAN.affine,
        SCAN_MASK.to(device),
    )


@pytest.mark.parametrize("stretch", [np.eye(3), [[1.2, 0.2, 0], [0, 0.9, 0.1], [0, 0, 1]]])
def test_tensors_and_odfs_turn_back_by_the_warps_rotation(stretch, device):
    move = resampler(deformation(TURN @ stretch), device)
    turn = torch.from_numpy(polar(TURN @ stretch)[0]).float()
    tensors = congruence(turn, TENSOR).expand(SCAN_MASK.numel(), 6).to(device)
    expected = SPD().chart(TENSOR)[0].expand(MASK.numel(), 6)
    assert_close(move.tensors(tensors).cpu(), expected, atol=1e-4, rtol=0)
    assert ROOT_SPHERE.distance(move.roots(root(tensors)).cpu(), root(TENSOR)).max() < 1e-3


def test_an_eigenvalue_lost_to_noise_does_not_swamp_the_mean():
    tensors = torch.tensor([1.5e-3, 0, 0, 1.5e-3, 0, 0]).expand(SCAN_MASK.numel(), 6)
    moved = SPD().unchart(resampler(deformation(np.eye(3))).tensors(tensors))
    assert moved[0, 5] == pytest.approx(5e-5, rel=1e-3)


@pytest.mark.needs("mrtransform")
def test_odfs_move_as_mrtrix_moves_them_under_a_bend(tmp_path):
    """The warp is conformal, since MRtrix3 would also shear an ODF, and we only turn it."""
    turned, pole = deformation(TURN), torch.tensor([0, 50.0, 0]).view(3, 1, 1, 1)
    inverted = 50**2 * (turned - pole) / (turned - pole).square().sum(0) + pole
    positions = inverted * torch.tensor([1, -1, 1]).view(3, 1, 1, 1)
    tensors = TENSOR.repeat(SCAN_MASK.numel(), 1)
    tensors[:, 3] *= (0.03 * SCAN.positions("cpu")[0].flatten()).exp()
    odfs = odf_of_root(root(tensors))
    source = write_voxels(tmp_path / "odf.nii", odfs, SCAN_MASK, SCAN.affine)
    warp, result = (
        write_deformation(tmp_path / "warp.nii", positions, TEMPLATE),
        tmp_path / "to.nii",
    )
    options = [
        "-warp",
        warp,
        "-reorient_fod",
        "yes",
        "-interp",
        "linear",
        "-strides",
        warp,
        "-quiet",
    ]
    subprocess.run(["mrtransform", source, result, *options], check=True)

    theirs, move = root_of_odf(read_voxels(result, MASK)), resampler(positions)
    distances = ROOT_SPHERE.distance(move.roots(root(tensors)), theirs).view(MASK.shape)
    # On the grid's faces, one-sided differences see a shear that is not there.
    assert distances[1:-1, 1:-1, 1:-1].max() < 0.003
    assert ROOT_SPHERE.distance(move.scalars(root(tensors)), theirs).mean() > 0.15
