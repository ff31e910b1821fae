import pytest
import torch

from bids_odfglow.geometry.flat import Euclidean, PositiveReals
from bids_odfglow.geometry.means import frechet_mean
from bids_odfglow.geometry.product import Product
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere

MANIFOLDS = [
    Euclidean(2),
    PositiveReals(2),
    Sphere(1),
    Sphere(44),
    SPD(),
    SPD(3, "cholesky"),
    Product((Sphere(2), PositiveReals())),
]
every_manifold = pytest.mark.parametrize("manifold", MANIFOLDS, ids=str)


def cloud(manifold, *shape, spread=2.0):
    generator = torch.Generator().manual_seed(0)
    coordinates = torch.randn(*shape, manifold.dim, generator=generator, dtype=torch.float64)
    weights = torch.rand(*shape, generator=generator, dtype=torch.float64)
    return manifold.unchart(spread * coordinates / manifold.dim**0.5), weights


@every_manifold
def test_the_weighted_logarithms_cancel_at_the_mean(manifold, device):
    points, weights = (part.to(device) for part in cloud(manifold, 20, 6))
    mean = frechet_mean(manifold, points, weights)
    pull = (weights[..., None] * manifold.log(mean[:, None], points)).sum(1)
    assert manifold.components(mean, pull).abs().max() < 1e-7


@every_manifold
def test_the_mean_of_two_points_lies_on_their_geodesic(manifold):
    points, _ = cloud(manifold, 5, 2, spread=1.0)
    first, second = points.unbind(1)
    mean = frechet_mean(manifold, points, torch.tensor([3.0, 1.0], dtype=torch.float64))
    torch.testing.assert_close(mean, manifold.exp(first, manifold.log(first, second) / 4))


@pytest.mark.parametrize("manifold", [Sphere(2), SPD(2)], ids=str)
@pytest.mark.parametrize("spread", [0.0, 0.5])
def test_gradients_equal_finite_differences_even_where_points_coincide(manifold, spread):
    points, weights = cloud(manifold, 3, spread=spread)

    def mean(coordinates, weights):
        return frechet_mean(manifold, manifold.unchart(coordinates), weights)

    arguments = (manifold.chart(points)[0].requires_grad_(), weights.requires_grad_())
    assert torch.autograd.gradcheck(mean, arguments, fast_mode=True)
