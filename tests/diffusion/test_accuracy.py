import numpy as np
import pytest
import torch
from dipy.data import get_sphere
from dipy.reconst.odf import gfa
from dipy.reconst.shm import sh_to_sf

from bids_odfglow.diffusion import accuracy
from bids_odfglow.geometry import odf
from bids_odfglow.geometry.matrices import pack


def fibres(*degrees):
    """The ODF of equal fibres in the xy plane."""
    angles = torch.tensor(degrees).deg2rad()
    axes = torch.stack([angles.cos(), angles.sin(), 0 * angles], -1)
    tensors = pack(torch.eye(3) + 4 * axes[:, :, None] * axes[:, None, :])
    return odf.odf_of_amplitudes(odf.amplitudes_of_tensor(tensors)).mean(0, keepdim=True)


def test_distance_and_paper_error_follow_their_definitions_on_all_362_directions():
    first, second = fibres(0.0), fibres(10.0, 80.0)
    sphere = get_sphere(name="symmetric362")
    p, q = (
        sh_to_sf(x.double().numpy(), sphere, sh_order_max=8, basis_type="tournier07", legacy=False)
        for x in (first, second)
    )
    p, q = (x.clip(0) / x.clip(0).sum() for x in (p, q))
    error = accuracy.paper_error(odf.amplitudes_of_odf(first), odf.amplitudes_of_odf(second))
    assert odf.odf_distance(first, second).item() == pytest.approx(
        np.arccos(np.sqrt(p * q).sum()), 1e-4
    )
    assert error.item() == pytest.approx(((p - q) ** 2).sum(), 1e-4)


def test_angular_correlation_ignores_the_isotropic_part_and_pads_lower_orders():
    one, other = torch.tensor([9.0, 3, 0, 0, 0, 0]), torch.tensor([1.0, 3, *[0] * 12, 4])
    assert accuracy.angular_correlation(one, other).item() == pytest.approx(3 / 5)


def test_crossing_errors_count_peaks_and_measure_their_angles():
    reference = torch.cat([fibres(0.0, 90.0), fibres(0.0, 90.0), fibres(0.0)])
    predicted = torch.cat([fibres(12.0, 102.0), fibres(0.0), fibres(50.0)])
    count, angle = accuracy.crossing_errors(accuracy.peaks(predicted), accuracy.peaks(reference))
    assert count.tolist() == [0, 1]
    assert angle.tolist() == pytest.approx([12, 45], abs=3)


def test_a_uniform_odf_has_no_peaks():
    for count in (1, 45):
        uniform = torch.eye(1, count) * odf.UNIFORM_COEFFICIENT
        assert not accuracy.peaks(uniform).any()


def test_second_peaks_are_matched_by_any_peak_of_the_other_odf():
    x, y, z = torch.eye(3)
    near, far, none = x + 0.3 * y, x + 0.4 * y, 0 * x
    reference = torch.stack([z, x, y, z, x, none, z, x, none, z, none, none]).view(4, 3, 3)
    predicted = torch.stack([x, z, none, z, -near, none, z, far, none, z, x, y]).view(4, 3, 3)
    found = accuracy.crossing_detection(predicted, reference)
    assert (found.recall, found.precision, found.f1) == pytest.approx((2 / 4, 2 / 5, 4 / 9))
    assert accuracy.crossing_detection(predicted * 0, reference).f1 == 0


def test_generalized_fa_is_dipys():
    odfs, sphere = torch.cat([fibres(0.0), fibres(0.0, 60.0)]), get_sphere(name="repulsion724")
    values = sh_to_sf(odfs.numpy(), sphere, sh_order_max=8, basis_type="tournier07", legacy=False)
    np.testing.assert_allclose(accuracy.generalized_fa(odfs), gfa(values), atol=2e-3)
    assert accuracy.generalized_fa(torch.zeros(45)) == 0


def test_white_matter_is_eroded_once_but_not_across_a_thin_slab():
    for shape, expected in [((5, 5, 5), 27), ((5, 5, 2), 18)]:
        mask = torch.ones(shape, dtype=torch.bool)
        assert accuracy.white_matter(mask, torch.full((mask.numel(),), 0.3)).sum() == expected
        assert not accuracy.white_matter(mask, torch.full((mask.numel(),), 0.2)).any()
