import math

import pytest
import torch
from torch.nn.functional import normalize

from bids_odfglow.diffusion.peaks import as_sh2peaks, find_peaks, nearest_degrees, peak_confidence
from bids_odfglow.geometry.harmonics import degrees_and_phases, harmonics
from tests.gpu_stand_in import pretended_gpu
from tests.mrtrix import mrtrix, read_rows, write_rows


def lobes(vectors, order=8):
    """Fibre ODFs with a lobe along each vector (voxels, fibres, 3), weighted by its length."""
    degree = degrees_and_phases(order)[0]
    each = harmonics(normalize(vectors, dim=-1), order) * (-0.02 * degree * (degree + 1)).exp()
    return (vectors.norm(dim=-1, keepdim=True) * each).sum(1)


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def right_angles(voxels, *weights):
    return torch.linalg.qr(normal(voxels, 3, 3)).Q * torch.tensor(weights)[:, None]


@pytest.mark.parametrize("order", [6, 8, 10])
def test_peaks_lie_off_the_grid_with_their_amplitudes_largest_first(order, device):
    fibres = right_angles(500, 1, 0.7, 0.1)
    fods = lobes(fibres[:, [1, 2, 0]], order)
    peaks = find_peaks(fods.to(device)).cpu()
    heights = (harmonics(normalize(fibres[:, :2], dim=-1), order) * fods[:, None]).sum(-1)
    torch.testing.assert_close(peaks[:, :2].norm(dim=-1), heights, rtol=1e-4, atol=0)
    assert nearest_degrees(fibres[:, :2], peaks).max() < 0.1
    assert not peaks[:, 2].any()


def test_an_odf_that_is_flat_negative_or_broken_has_no_peaks():
    odfs = torch.zeros(4, 45)
    odfs[1, 0], odfs[2, [0, 3]], odfs[3] = 1, torch.tensor([-1, 0.1]), torch.nan
    assert find_peaks(odfs).eq(0).all()
    assert find_peaks(odfs[:0]).shape == (0, 3, 3)


@pytest.mark.needs("sh2peaks")
def test_peaks_and_their_format_are_those_of_sh2peaks(tmp_path):
    fods = lobes(normal(600, 3, 3)) + 0.02 * normal(600, 45, seed=1)
    fods[:10] = torch.nn.functional.pad(lobes(normal(10, 1, 3), order=2), (0, 39))
    fods[0] = 0
    write_rows(tmp_path / "fods.nii", fods)
    mrtrix(tmp_path, "sh2peaks fods.nii peaks.nii")
    volumes, ours = read_rows(tmp_path / "peaks.nii"), find_peaks(fods, share=0)
    assert torch.equal(as_sh2peaks(ours)[:10].isnan(), volumes[:10].isnan())
    theirs = volumes.nan_to_num().view(-1, 3, 3)
    same = torch.minimum((ours - theirs).norm(dim=-1), (ours + theirs).norm(dim=-1)) < 0.01
    assert same[:, 0].float().mean() > 0.995
    assert same[theirs.norm(dim=-1) > theirs[:, :1].norm(dim=-1) / 3].float().mean() > 0.99


def draws_of(fibres, count, degrees, chance):
    """Each fibre strays by `degrees` along each tangent, and the second is there by `chance`."""
    for seed in range(count):
        lengths = fibres.norm(dim=-1, keepdim=True)
        strays = math.radians(degrees) * normal(*fibres.shape, seed=100 + seed)
        drawn = normalize(normalize(fibres, dim=-1) + strays, dim=-1) * lengths
        drawn[:, 1] *= torch.special.ndtr(normal(len(fibres), 1, seed=200 + seed)) < chance
        yield lobes(drawn)


@pytest.mark.parametrize("degrees", [1.5, 4, 7])
def test_confidence_is_calibrated(degrees, device):
    fibres = right_angles(1500, 1, 0.7, 0)
    *draws, further = draws_of(fibres, 13, degrees, chance=0.6)
    confidence = peak_confidence(fibres.to(device), (draw.to(device) for draw in draws))
    probability, cone = confidence.probability.cpu(), confidence.cone_degrees.cpu()
    assert probability.mean(0).tolist() == pytest.approx([1, 0.6, 0], abs=0.025)
    angles = nearest_degrees(fibres, find_peaks(further))
    assert (angles <= cone)[angles <= 20].float().mean() == pytest.approx(0.9, abs=0.03)
    assert not cone[:, 2].any()


def test_a_peak_that_no_draw_has_is_improbable_and_its_cone_is_the_widest():
    fibres = right_angles(20, 1, 0.7, 0)
    with pretended_gpu() as gpu:
        confidence = peak_confidence(fibres.to(gpu), [lobes(fibres[:, :1]).to(gpu)])
        assert confidence.probability.cpu().unique(dim=0).tolist() == [[1, 0, 0]]
        assert confidence.cone_degrees.cpu()[:, 1].eq(20).all()
    with pytest.raises(ValueError, match="at least one draw"):
        peak_confidence(fibres, [])
