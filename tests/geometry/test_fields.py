import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.testing import assert_close

from bids_odfglow.geometry.fields import FWHM_PER_SIGMA, TRUNCATION, interpolate, smooth
from bids_odfglow.geometry.flat import Euclidean
from bids_odfglow.geometry.matrices import unpack
from bids_odfglow.geometry.means import frechet_mean
from bids_odfglow.geometry.odf import ROOT_SPHERE, amplitudes_of_tensor, root_of_amplitudes, sample
from bids_odfglow.geometry.spd import SPD


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def fibres(count):
    """Tensors of one shape that point every way."""
    x, y, z = torch.nn.functional.normalize(torch.randn(3, count), dim=0)
    outer = torch.stack([x * x, x * y, x * z, y * y, y * z, z * z], -1)
    return 1.3 * outer + 0.4 * torch.tensor([1.0, 0, 0, 1, 0, 1])


@pytest.mark.parametrize("shape", [(7, 8, 5), (6, 5, 1)])
@pytest.mark.parametrize("fwhm", [(2, 2, 2), (4.5, 0, 1.5), (30, 30, 30)])
def test_flat_smoothing_is_scipys_gaussian_filter_within_the_mask(shape, fwhm, device):
    mask, image = torch.rand(shape) > 0.3, torch.randn(shape)

    def filtered(values):
        sigma = np.array(fwhm) / FWHM_PER_SIGMA
        return ndimage.gaussian_filter(values.numpy(), sigma, mode="constant", truncate=TRUNCATION)

    expected = filtered(image * mask)[mask] / filtered(mask.float())[mask]
    smoothed = smooth(Euclidean(), image[mask][:, None].to(device), mask.to(device), fwhm)
    assert_close(smoothed[:, 0].cpu(), torch.from_numpy(expected))


def test_flat_interpolation_is_scipys_within_the_mask(device):
    mask, image = torch.rand(6, 7, 5) > 0.2, torch.randn(6, 7, 5)
    positions = torch.rand(300, 3) * 10 - 2

    def mapped(values):
        return ndimage.map_coordinates(values, positions.T, order=1, mode="grid-constant")

    expected = torch.from_numpy(mapped(image * mask)) / torch.from_numpy(mapped(mask.float()))
    arguments = (each.to(device) for each in (image[mask][:, None], mask, positions))
    values = interpolate(Euclidean(), *arguments)[:, 0].cpu()
    assert_close(values, expected, equal_nan=True, atol=1e-3, rtol=0)


def test_smoothed_odfs_are_valid_and_are_the_frechet_means_of_their_neighbours(device):
    mask = torch.rand(5, 6, 5) > 0.2
    roots, voxels = root_of_amplitudes(amplitudes_of_tensor(fibres(mask.sum()))), mask.nonzero()
    offsets = voxels[:, None] - voxels
    weights = 0.5 ** offsets.square().sum(-1) * (offsets.abs() <= 2).all(-1)
    expected = frechet_mean(ROOT_SPHERE, roots.double(), weights.double())
    smoothed = smooth(ROOT_SPHERE, roots.to(device), mask.to(device), [2, 2, 2]).cpu()
    assert ROOT_SPHERE.distance(smoothed.double(), expected).max() < 5e-5
    assert sample(smoothed).min() > 0


@pytest.mark.parametrize("row", [0, 17])
def test_a_point_that_is_not_finite_counts_as_background(row):
    mask = torch.ones(4, 4, 3, dtype=torch.bool)
    roots = root_of_amplitudes(amplitudes_of_tensor(fibres(mask.sum())))
    roots[row], others = torch.nan, torch.arange(len(roots)) != row
    damaged, clean = (roots, mask), (roots[others], others.view(mask.shape))
    smoothed = smooth(ROOT_SPHERE, *damaged, [2, 2, 2])
    assert smoothed[row].isnan().all()
    assert_close(smoothed[others], smooth(ROOT_SPHERE, *clean, [2, 2, 2]))
    positions = mask.nonzero() + 0.3
    assert_close(*(interpolate(ROOT_SPHERE, *field, positions) for field in (damaged, clean)))


def test_smoothing_does_not_swell_tensors():
    mask = torch.ones(3, 3, 2, dtype=torch.bool)
    tensors = fibres(mask.sum())
    volumes = unpack(tensors).det()
    assert_close(unpack(smooth(SPD(), tensors, mask, [2, 2, 2])).det(), volumes)
    assert (unpack(smooth(Euclidean(6), tensors, mask, [2, 2, 2])).det() > 1.2 * volumes).all()


def test_interpolation_follows_the_geodesic_between_two_voxels():
    roots = root_of_amplitudes(amplitudes_of_tensor(fibres(2)))
    mask, along = torch.ones(2, 1, 1, dtype=torch.bool), torch.linspace(0, 1, 5)[:, None]
    values = interpolate(ROOT_SPHERE, roots, mask, along * torch.tensor([1.0, 0, 0]))
    assert_close(values, ROOT_SPHERE.exp(roots[0], along * ROOT_SPHERE.log(*roots)))
