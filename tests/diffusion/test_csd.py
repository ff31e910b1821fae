"""Deconvolution beside MRtrix3's and DIPY's on a real scan, and beside the truth of a made one."""

import numpy as np
import pytest
import torch
from dipy.core.gradients import gradient_table
from dipy.core.sphere import Sphere
from dipy.reconst.csdeconv import AxSymShResponse, ConstrainedSphericalDeconvModel
from torch.nn.functional import normalize

from bids_odfglow import api
from bids_odfglow.diffusion.accuracy import angular_correlation
from bids_odfglow.diffusion.csd import fit_csd, is_multi_tissue
from bids_odfglow.diffusion.deconvolution import deconvolve_tissues
from bids_odfglow.diffusion.mask import brain_mask
from bids_odfglow.diffusion.peaks import find_peaks, nearest_degrees
from bids_odfglow.diffusion.response import estimate_responses
from bids_odfglow.errors import DataError
from bids_odfglow.geometry import odf
from bids_odfglow.geometry.harmonics import spiral_directions
from bids_odfglow.simulate.protocols import protocol_table
from tests.gpu_stand_in import pretended_gpu
from tests.mrtrix import mrtrix, read_rows, write_rows

pytestmark = pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
SINGLE, CROSSING, GREY, FLUID = (slice(start, start + 250) for start in range(0, 1000, 250))


def made_brain(table, noise=0.01):
    """The signal of four kinds of voxel, and the fibres (voxels, 2, 3) of the first two."""
    random = torch.Generator().manual_seed(0)
    first, other = normalize(torch.randn(2, 250, 3, generator=random), dim=-1)
    second = normalize(torch.linalg.cross(first, other), dim=-1)
    b, directions = torch.tensor(table.bvals / 1000).float(), torch.tensor(table.directions).float()
    one, two = ((-b * (0.3 + 1.4 * (axes @ directions.T) ** 2)).exp() for axes in (first, second))
    grey, fluid = 1.2 * (-0.8 * b).exp(), 2.5 * (-3 * b).exp()
    clean = torch.cat([one, (one + two) / 2, grey.expand_as(one), fluid.expand_as(one)])
    signal = 700 * (clean + noise * torch.randn(clean.shape, generator=random))
    return signal, torch.stack([first, second], 1)


def with_bvals(bvals):
    table = protocol_table(f"2x0,{len(bvals)}x1000")
    table.bvals[table.weighted] = bvals
    return table


TABLES = {
    "one shell": protocol_table("5x0,60x1500"),
    "30 directions": protocol_table("1x0,30x1500"),
    "jittered": with_bvals(1500 + 90 * np.sin(np.arange(60))),
    "a stray volume": with_bvals([1650] + 59 * [1500]),
    "two shells": protocol_table("6x0,30x1000,60x2000"),
    "two sparse shells": protocol_table("1x0,12x1000,20x2000"),
    "shells of three": protocol_table("2x0,3x200,3x600,60x2000"),
    "no shells": with_bvals(np.linspace(300, 3000, 80)),
}


@pytest.mark.parametrize("name", TABLES)
def test_fibres_and_their_density_are_recovered(name, device):
    table = TABLES[name]
    signal, fibres = made_brain(table)
    fods = fit_csd(signal.to(device), table).cpu()
    density, peaks = fods[:, 0] / odf.UNIFORM_COEFFICIENT, find_peaks(fods)
    assert nearest_degrees(fibres[:, :1], peaks[SINGLE]).quantile(0.95) < 3
    assert nearest_degrees(fibres, peaks[CROSSING]).quantile(0.95) < 5
    assert peaks[SINGLE, 1].any(-1).float().mean() < 0.02
    assert density[SINGLE].mean() == pytest.approx(1, abs=0.06)
    assert density[CROSSING].mean() == pytest.approx(1, abs=0.12)
    assert density[FLUID].mean() < 0.1
    assert is_multi_tissue(table) == ("shells" in name)
    assert (density[GREY].mean() < 0.15) == ("shells" in name)


@pytest.mark.parametrize("directions", [6, 12, 60])
def test_responses_are_the_made_ones(directions):
    table = protocol_table(f"1x0,{directions}x1000")
    responses = estimate_responses(made_brain(table)[0], table)
    t = np.linspace(-1, 1, 501)
    legendre = np.polynomial.legendre.legfit(t, 700 * np.exp(-0.3 - 1.4 * t**2), 12)[:9:2]
    expected = legendre * np.sqrt(4 * np.pi / (4 * np.arange(5) + 1))
    np.testing.assert_allclose(responses.white.coefficients[1], expected, atol=0.02 * expected[0])
    for tissue, b0, diffusivity in ((responses.grey, 1.2, 0.8), (responses.fluid, 2.5, 3)):
        level = tissue.coefficients[:, 0] * odf.UNIFORM_COEFFICIENT / 700
        np.testing.assert_allclose(level, [b0, b0 * np.exp(-diffusivity)], atol=0.015)


@pytest.mark.parametrize("name", ["30 directions", "two sparse shells"])
def test_the_order_of_voxels_the_units_and_the_device_change_nothing(name):
    signal, _ = made_brain(table := TABLES[name])
    expected, order = fit_csd(signal, table), torch.arange(1000) * 387 % 1000
    torch.testing.assert_close(fit_csd(signal[order], table), expected[order], atol=2e-3, rtol=0)
    torch.testing.assert_close(fit_csd(signal / 4096, table), expected, atol=2e-3, rtol=0)
    with pretended_gpu() as gpu:
        torch.testing.assert_close(
            fit_csd(signal.to(gpu), table).cpu(), expected, atol=2e-3, rtol=0
        )


@pytest.mark.parametrize("name", ["30 directions", "two sparse shells"])
def test_broken_voxels_spoil_no_others(name):
    signal, _ = made_brain(table := TABLES[name])
    broken = signal[:8].clone()
    for row, value in enumerate([torch.nan, torch.inf, 0, -5]):
        broken[row], broken[4 + row, 1::2] = value, value
    fods = fit_csd(torch.cat([signal, broken]), table)
    assert fods.isfinite().all()
    torch.testing.assert_close(fods[:1000], fit_csd(signal, table), atol=0.01, rtol=0)
    assert fit_csd(signal[:1], table).isfinite().all()
    with pytest.raises(DataError, match="no voxel is darker"):
        fit_csd(broken[:4], table)


@pytest.fixture(scope="module")
def slices(data):
    stem = data / "multishell" / "sub-01" / "dwi" / "sub-01_dwi"
    scan = api.read_scan(*(stem.with_suffix(end) for end in (".nii.gz", ".bval", ".bvec")))
    signal = scan.signal[brain_mask(scan)]
    return signal, scan.table, estimate_responses(signal, scan.table)


def hand_over(folder, signal, table):
    write_rows(folder / "dwi.nii", signal)
    np.savetxt(folder / "grad.b", np.column_stack([table.directions, table.bvals]))
    x, y, z = spiral_directions(300).numpy().T
    np.savetxt(folder / "ours.txt", np.column_stack([np.arctan2(y, x), np.arccos(z)]))


def relative_error(ours, theirs):
    return (ours - theirs).norm() / theirs.norm()


@pytest.mark.needs("dwi2fod")
@pytest.mark.parametrize("directions", [6, 12, 30, 60])
def test_one_shell_is_mrtrix3s(slices, directions, tmp_path):
    signal, table, responses = slices
    volumes = [0, *table.shells()[1][:directions]]
    signal, table = signal[::20, volumes], table[volumes]
    hand_over(tmp_path, signal, table)
    np.savetxt(tmp_path / "white.txt", responses.white.coefficients[2:])
    command = "dwi2fod csd dwi.nii white.txt {} -lmax 8 -grad grad.b"
    mrtrix(tmp_path, command.format("default.nii"))
    mrtrix(tmp_path, command.format("same.nii -directions ours.txt"))
    fods = fit_csd(signal, table, responses)
    assert relative_error(fods, read_rows(tmp_path / "same.nii")) < 0.005
    assert relative_error(fods, read_rows(tmp_path / "default.nii")) < 0.05


@pytest.mark.needs("dwi2fod")
def test_several_shells_are_mrtrix3s(slices, tmp_path):
    signal, table, responses = slices
    hand_over(tmp_path, signal := signal[::40], table)
    for name, response in vars(responses).items():
        np.savetxt(tmp_path / f"{name}.txt", response.coefficients)
    pairs = " ".join(f"{name}.txt {name}.nii" for name in vars(responses))
    mrtrix(tmp_path, f"dwi2fod msmt_csd dwi.nii {pairs} -grad grad.b -directions ours.txt")
    ours = deconvolve_tissues(signal, table, *vars(responses).values()).split([45, 1, 1], 1)
    for name, tissue in zip(vars(responses), ours, strict=True):
        assert relative_error(tissue, read_rows(tmp_path / f"{name}.nii").view(tissue.shape)) < 0.04


def test_one_shell_is_near_dipys(slices):
    """With MRtrix3's weight and threshold for negative lobes. DIPY has no ridge."""
    signal, table, responses = slices
    signal, table = signal[::40, table.bvals != 1000], table[table.bvals != 1000]
    model = ConstrainedSphericalDeconvModel(
        gradient_table(table.bvals, bvecs=table.directions),
        AxSymShResponse(1.0, responses.white.coefficients[2]),
        lambda_=0.344,
        tau=0,
    )
    sphere = Sphere(xyz=odf.odf_directions().numpy())
    theirs = odf.project(torch.from_numpy(model.fit(signal.numpy()).odf(sphere))).float()
    ours = fit_csd(signal, table, responses)
    assert angular_correlation(ours, theirs).median() > 0.97
    assert relative_error(ours[:, 0], theirs[:, 0]) < 0.02


def test_the_responses_of_a_real_scan_are_near_mrtrix3s(slices):
    """Recorded from MRtrix3 3.0.3, which takes 20 s: `dwi2response tournier` at b = 2000, and
    `dhollander -erode 0`, in the same mask.
    """
    responses = slices[2]
    np.testing.assert_allclose(responses.white.coefficients[2], [515, -223, 73, -18, 4], atol=10)
    np.testing.assert_allclose(responses.grey.coefficients[:, 0], [2779, 1178, 621], rtol=0.04)
    np.testing.assert_allclose(responses.fluid.coefficients[:, 0], [3849, 134, 40], atol=80)
