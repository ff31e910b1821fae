"""The laws that every manifold obeys."""

import pytest
import torch
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from bids_odfglow.geometry.flat import Euclidean, PositiveReals
from bids_odfglow.geometry.product import Product
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere

MANIFOLDS = [
    Euclidean(3),
    PositiveReals(3),
    Sphere(2),
    Sphere(2, "log"),
    Sphere(44),
    SPD(2),
    SPD(3),
    SPD(3, "cholesky"),
    Product((Sphere(2), SPD(2), PositiveReals(1))),
]
pytestmark = pytest.mark.parametrize("manifold", MANIFOLDS, ids=str)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def noise(*shape):
    return torch.randn(*shape, dtype=torch.float64) * 0.7 / shape[-1] ** 0.5


def points(manifold, count=7):
    return manifold.unchart(noise(count, manifold.dim))


def vectors(manifold, x):
    return manifold.tangent(x, noise(len(x), manifold.dim).to(x))


def test_log_undoes_exp_and_has_the_length_of_the_geodesic(manifold, device):
    x = points(manifold).to(device)
    v = vectors(manifold, x)
    y = manifold.exp(x, v)
    assert_close(manifold.log(x, y), v)
    assert_close(manifold.distance(x, y), manifold.inner(x, v, v).sqrt())
    assert_close(manifold.distance(x, manifold.exp(x, v / 3)), manifold.distance(x, y) / 3)


def test_distance_is_a_metric(manifold):
    x, y, z = (points(manifold, 100) for _ in range(3))
    assert_close(manifold.distance(x, y), manifold.distance(y, x))
    assert (manifold.distance(x, z) <= manifold.distance(x, y) + manifold.distance(y, z)).all()
    assert manifold.distance(x.float(), x.float()).max() < 1e-5


def test_small_distances_survive_single_precision(manifold):
    x = points(manifold)
    y = manifold.exp(x, 1e-3 * vectors(manifold, x))
    single = manifold.distance(x.float(), y.float())
    assert_close(single.double(), manifold.distance(x, y), rtol=1e-2, atol=0)


def test_transport_keeps_angles_and_carries_a_geodesics_velocity(manifold):
    x, y = points(manifold), points(manifold)
    u, v = vectors(manifold, x), vectors(manifold, x)
    carried = manifold.inner(y, manifold.transport(x, y, u), manifold.transport(x, y, v))
    assert_close(carried, manifold.inner(x, u, v))
    assert_close(manifold.transport(x, y, manifold.log(x, y)), -manifold.log(y, x))


def test_frames_are_orthonormal(manifold):
    x = points(manifold)
    frame = manifold.frame(x)
    gram = manifold.inner(x[:, None, None], frame[:, :, None], frame[:, None])
    identity = torch.eye(manifold.dim, dtype=x.dtype).expand_as(gram)
    assert_close(gram, identity)
    assert_close(manifold.components(x[:, None], frame), identity)


def test_the_chart_inverts(manifold, device):
    coordinates = noise(7, manifold.dim).to(device)
    assert_close(manifold.chart(manifold.unchart(coordinates))[0], coordinates)


def test_the_charts_logdet_is_autograds(manifold):
    for x in points(manifold, 3):

        def coordinates(step, x=x):
            return manifold.chart(manifold.exp(x, manifold.tangent(x, step)))[0]

        derivative = jacobian(coordinates, x.new_zeros(manifold.dim))
        assert_close(manifold.chart(x)[1], derivative.slogdet().logabsdet)


def test_the_group_acts_by_isometries(manifold):
    x, y, generator = points(manifold), points(manifold), noise(manifold.group_dim)
    moved = manifold.act(generator, x)
    assert manifold.distance(x, moved).min() > 1e-3
    assert_close(manifold.distance(moved, manifold.act(generator, y)), manifold.distance(x, y))
    assert_close(manifold.act(-generator, moved), x)


@pytest.mark.parametrize("spread", [0.0, 1e-9, 1.0], ids=["origin", "beside", "anywhere"])
def test_gradients_match_finite_differences(manifold, spread):
    """The origin is the sphere's pole, and the matrix whose eigenvalues all repeat."""

    def everything(a, b):
        x, y = manifold.unchart(a), manifold.unchart(b)
        log = manifold.log(x, y)
        return torch.hstack(
            [*manifold.chart(x), manifold.exp(x, log), manifold.distance(x, y) ** 2]
        )

    a, b = ((spread * noise(manifold.dim)).requires_grad_() for _ in range(2))
    assert torch.autograd.gradcheck(everything, (a, b), atol=1e-5, fast_mode=True)
