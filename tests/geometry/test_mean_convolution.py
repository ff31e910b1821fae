"""The Frechet mean as a convolution, against SciPy and geomstats."""

import math

import pytest
import torch
from scipy import ndimage
from torch.testing import assert_close

from bids_odfglow.errors import DataError, SettingsError
from bids_odfglow.geometry.fields import convolve
from bids_odfglow.geometry.flat import Euclidean
from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.geometry.mean_convolution import MeanConvolution
from bids_odfglow.geometry.means import frechet_mean
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere
from tests.geometry.oracles import geomstats_mean

CURVED = pytest.mark.parametrize("manifold", [Sphere(2), Sphere(44), SPD(3)], ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def scattered(manifold, count, spread=0.5):
    noise = torch.randn(count, manifold.dim, dtype=torch.float64)
    return manifold.unchart(noise * spread / math.sqrt(manifold.dim))


def random_layer(manifold):
    layer = MeanConvolution(manifold).double()
    torch.nn.init.normal_(layer.logits)
    return layer.requires_grad_(False)


@CURVED
def test_the_mean_agrees_with_geomstats(manifold):
    points, weights = scattered(manifold, 12, spread=1.0), torch.rand(12).double()
    theirs = geomstats_mean(manifold, epsilon=1e-20, max_iter=100)(points, weights)
    assert_close(frechet_mean(manifold, points, weights), theirs)


def test_in_flat_space_it_is_ordinary_convolution_within_the_mask(device):
    layer, image = random_layer(Euclidean(1)), torch.randn(5, 7, 6).double()
    mask = torch.rand(image.shape) < 0.7
    sums, weights = (
        torch.from_numpy(ndimage.convolve(v.numpy(), layer.kernel.numpy(), mode="constant"))
        for v in (image * mask, mask.double())
    )
    found = layer.to(device)(image[mask][:, None].to(device), mask.to(device))
    assert_close(found[:, 0].cpu(), (sums / weights)[mask])


@CURVED
def test_each_voxel_becomes_the_mean_of_its_neighbours(manifold):
    layer, points = random_layer(manifold), scattered(manifold, 27)
    middle = layer(points, torch.ones(3, 3, 3, dtype=torch.bool))[13]
    theirs = geomstats_mean(manifold, epsilon=1e-20)(points, layer.kernel.flatten().flip(0))
    assert manifold.distance(middle, theirs) < 1e-4


@CURVED
def test_the_mean_and_the_convolution_commute_with_isometries(manifold):
    layer, points = random_layer(manifold), scattered(manifold, 24)
    mask, move = (
        torch.ones(4, 3, 2, dtype=torch.bool),
        0.3 * torch.randn(manifold.group_dim).double(),
    )
    moved = manifold.act(move, points)
    assert_close(frechet_mean(manifold, moved), manifold.act(move, frechet_mean(manifold, points)))
    expected = manifold.act(move, layer(points, mask))
    assert manifold.distance(layer(moved, mask), expected).max() < 1e-4


@pytest.mark.parametrize("manifold", [Sphere(2), SPD(2)], ids=str)
def test_a_kernel_is_learned_from_its_results(manifold):
    teacher, student = random_layer(manifold), MeanConvolution(manifold).double()
    mask = torch.rand(4, 4, 4) < 0.9
    points = scattered(manifold, int(mask.sum()))
    target = teacher(points, mask)
    optimizer = torch.optim.LBFGS(student.parameters(), max_iter=40, line_search_fn="strong_wolfe")

    def loss():
        optimizer.zero_grad()
        value = manifold.distance(student(points, mask), target).square().sum()
        value.backward()
        return value

    optimizer.step(loss)
    assert_close(student.kernel, teacher.kernel, atol=0.01, rtol=0)


def test_any_other_manifold_takes_plain_gradient_steps():
    class Disguised(Manifold):
        dim = size = 6
        group_dim = 9
        inner, distance, exp, log = SPD().inner, SPD().distance, SPD().exp, SPD().log
        transport, tangent, components = SPD().transport, SPD().tangent, SPD().components
        chart, unchart, act = SPD().chart, SPD().unchart, SPD().act

    points = scattered(SPD(), 9, spread=2.0)
    assert_close(frechet_mean(Disguised(), points), frechet_mean(SPD(), points))


@pytest.mark.parametrize("kernel", [torch.ones(3, 2, 3), torch.ones(3, 3), -torch.ones(1, 1, 1)])
def test_a_kernel_that_gives_no_mean_is_refused(kernel):
    with pytest.raises(DataError, match="odd sides and no negative"):
        convolve(Euclidean(), torch.ones(1, 1), torch.ones(1, 1, 1, dtype=torch.bool), kernel)


def test_a_kernel_without_a_middle_is_refused():
    with pytest.raises(SettingsError, match="cannot be 4"):
        MeanConvolution(Sphere(2), 4)
