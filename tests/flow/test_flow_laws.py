"""Every layer, and every stream on every manifold, is a real flow."""

from dataclasses import replace

import pytest
import torch
from torch.autograd.functional import jacobian
from torch.testing import assert_close

from bids_odfglow.flow import layers
from bids_odfglow.flow.glow import TwoStreamGlow
from bids_odfglow.flow.grids import Sites
from bids_odfglow.flow.presets import Architecture
from bids_odfglow.flow.stream import Stream
from bids_odfglow.geometry.flat import Euclidean, PositiveReals
from bids_odfglow.geometry.product import Product
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere
from tests.flow.models import shaken

SPATIAL = Architecture(grid_axes=2, coupling_kernel=3, coupling_width=8)
SHARED = replace(SPATIAL, shared_slices=2)
ADD, TURN = layers.Addition(), layers.Turning(3)
LAYERS = {
    "actnorm": lambda: layers.ActNorm(12, ADD),
    "actnorm with the group action": lambda: layers.ActNorm(12, TURN),
    "rotation of coordinates": lambda: layers.Rotation(12, 1),
    "rotation of points": lambda: layers.Rotation(12, 3),
    "coupling": lambda: layers.AffineCoupling(12, 1, ADD, SPATIAL, swap=False),
    "uneven coupling": lambda: layers.AffineCoupling(12, 4, ADD, SPATIAL, swap=True),
    "shared coupling": lambda: layers.AffineCoupling(12, 3, TURN, SHARED, swap=True),
    "squeeze": lambda: layers.Squeeze(layers.AffineCoupling(48, 1, ADD, SPATIAL, swap=False)),
    "split": lambda: layers.Split(layers.ActNorm(6, ADD)),
}
MANIFOLDS = [
    Sphere(3),
    PositiveReals(1),
    SPD(3),
    SPD(3, "cholesky"),
    Euclidean(2),
    Product((Sphere(2), PositiveReals(1))),
]
STREAMS = {
    "voxelwise": (Architecture(), (2, 1, 2)),
    "squeezed": (replace(SPATIAL, grid_axes=3, levels=1), (2, 2, 2)),
    "paper": (replace(SPATIAL, levels=2, whole_points=True, shared_slices=32), (4, 4)),
}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_inverts_and_its_logdet_is_autograds(name):
    layer = shaken(LAYERS[name]()).double()
    x = torch.randn(1, 2, 4, 12, dtype=torch.float64)
    y, logdet = layer(x)
    restored, inverse_logdet = layer.inverse(y)
    derivative = jacobian(lambda x: layer(x)[0], x, vectorize=True).reshape(x.numel(), -1)
    assert (y - x).abs().max() > 0.01
    assert_close(restored, x)
    assert_close(logdet.sum(), derivative.slogdet().logabsdet)
    assert_close(inverse_logdet, -logdet)


@pytest.mark.parametrize("manifold", MANIFOLDS, ids=str)
@pytest.mark.parametrize("name", STREAMS)
def test_a_stream_inverts_and_its_logdet_is_autograds(manifold, name):
    architecture, grid = STREAMS[name]
    stream = shaken(Stream(manifold, architecture)).double()
    sites = Sites(torch.ones(1, *grid, dtype=torch.bool))
    steps = torch.zeros(sites.mask.numel(), manifold.dim, dtype=torch.float64)
    points, anchor = manifold.unchart(torch.randn_like(steps) / 2), torch.randn_like(steps)

    def latent_after(steps):
        moved = manifold.exp(points, manifold.tangent(points, steps))
        return stream.encode(moved, sites, anchor)[0]

    latent, logdet = stream.encode(points, sites, anchor)
    derivative = jacobian(latent_after, steps).reshape(steps.numel(), -1)
    assert_close(stream.decode(latent, sites, anchor), points)
    assert_close(logdet.sum(), derivative.slogdet().logabsdet)


def test_the_conditional_density_integrates_to_one_and_is_what_samples_follow():
    """On the circle, where the integral is a sum and the distribution function is known."""
    model = shaken(TwoStreamGlow(SPD(2), Sphere(1), Architecture(bridge_blocks=0))).double()
    angles = torch.linspace(-torch.pi / 2, torch.pi / 2, 20_001, dtype=torch.float64)[1:-1]
    source = torch.tensor([2.0, 0.3, 1.0], dtype=torch.float64).expand(len(angles), 3)
    conditional = model.given(source, Sites(torch.ones(1, len(angles), 1, 1, dtype=torch.bool)))
    density = conditional.log_density(torch.stack([angles.cos(), angles.sin()], -1)).exp()
    cumulative = density.cumsum(0) * (angles[1] - angles[0])
    one_sigma = conditional.sample(torch.ones_like(angles)[:, None])[0]
    below = cumulative[angles <= torch.atan2(one_sigma[1], one_sigma[0])][-1]
    assert cumulative[-1].item() == pytest.approx(1, abs=1e-4)
    assert below.item() == pytest.approx(0.8413, abs=1e-3)


def test_actnorm_standardizes_its_first_batch():
    layer, x = layers.ActNorm(3, ADD), torch.randn(500, 3) * torch.tensor([0.1, 1, 9]) + 4
    layer.standardize(x)
    assert_close(layer(x)[0].mean(0), torch.zeros(3), atol=1e-4, rtol=0)
    assert_close(layer(x)[0].std(0, correction=0), torch.ones(3), atol=1e-4, rtol=0)
