"""The engine against a loop that fits every permutation, and against nilearn."""

from itertools import combinations

import numpy as np
import pytest
import torch
from scipy import stats

from bids_odfglow.geometry.sphere import Sphere
from bids_odfglow.stats import projections
from bids_odfglow.stats.design import make_design, relabel
from bids_odfglow.stats.permutation import permutation_test


@pytest.fixture(params=projections.ROUTES)
def route(request, monkeypatch):
    """Take this route wherever it applies."""
    cost = request.param.cost
    monkeypatch.setattr(request.param, "cost", staticmethod(lambda *given: cost(*given) / 1e6))


def freedman_lane(y, tested, nuisance, order):
    """F of y (n, d): permute the reduced model's residuals, add its fit back, and fit anew."""

    def fit(columns, values):
        return columns @ np.linalg.lstsq(columns, values)[0]

    full, shuffled = np.column_stack([tested, nuisance]), fit(nuisance, y)
    shuffled[order] += y - fit(nuisance, y)
    reduced, residual = (np.square(shuffled - fit(x, shuffled)).sum() for x in (nuisance, full))
    return (reduced - residual) / (residual / (len(y) - full.shape[1]))


@pytest.mark.parametrize("covariates", [0, 2])
@pytest.mark.usefixtures("route")
@pytest.mark.parametrize(("n", "dim"), [(14, 1), (16, 44), (42, 6)])
def test_vectors_equal_a_loop(n, dim, covariates, device):
    random = np.random.default_rng(0)
    tested, folds = random.permutation(n) % 2, np.arange(n) // (n // 2)
    ages = random.normal(30, 5, (n, covariates)) + tested[:, None]
    y = (random.normal(5, 1, (6, n, dim)) + (ages.sum(1) + folds)[:, None]).astype(np.float32)
    design = make_design(tested, {"age": ages} if covariates else None, blocks=folds.tolist())
    permutations = relabel(design, 99)
    outcome = permutation_test(torch.from_numpy(y), permutations, keep=10, device=device)

    nuisance = np.column_stack([np.ones(n), folds, ages])
    f = np.array([
        [freedman_lane(voxel.astype(float), tested, nuisance, o) for o in permutations.orders]
        for voxel in y
    ])  # fmt: skip
    np.testing.assert_allclose(outcome.f, f[:, 0], rtol=1e-3, atol=1e-5)
    # Statistics that agree to float32's precision count as ties.
    least, most = ((f[:, None] >= f[:, :10, None] * tie).sum(-1) for tie in (1 - 1e-9, 1 - 3e-5))
    counted = (outcome.p.T * 100).round().numpy()
    assert ((least <= counted) & (counted <= most)).all()


@pytest.mark.parametrize("continuous", [False, True])
def test_scalars_equal_nilearn(continuous):
    mass_univariate = pytest.importorskip("nilearn.mass_univariate")
    random, permutations = np.random.default_rng(1), 4000
    tested = random.normal(size=40) if continuous else np.arange(40) % 2.0
    age = random.normal(size=(40, 1))
    y = random.normal(size=(40, 200)) + age + np.outer(tested, np.linspace(-1, 1, 200))
    theirs = mass_univariate.permuted_ols(
        tested[:, None], y, age, n_perm=permutations, random_state=0, verbose=0
    )
    design = make_design(tested, {"age": age})
    ours = permutation_test(torch.from_numpy(y.T[..., None]), relabel(design, permutations))

    t = theirs["t"][0]
    np.testing.assert_allclose(ours.effect.sign() * ours.f.sqrt(), t, atol=1e-4)
    for p, expected in (
        (ours.pfwe(), 10 ** -theirs["logp_max_t"][0]),
        (ours.p[0], 2 * stats.t.sf(np.abs(t), design.df)),
    ):
        error = np.sqrt(2 * (expected * (1 - expected) + 1 / permutations) / permutations)
        assert (np.abs(p.numpy() - expected) < 4 * error).all()


def test_the_effect_is_cohens_d():
    y = np.random.default_rng(2).normal(size=20)
    first, second = y[:8], y[8:]
    pooled = np.sqrt((7 * first.var(ddof=1) + 11 * second.var(ddof=1)) / 18)
    permutations = relabel(make_design(np.arange(20) >= 8), 10)
    outcome = permutation_test(torch.from_numpy(y[None, :, None]), permutations)
    assert outcome.effect.item() == pytest.approx((second.mean() - first.mean()) / pooled, 1e-4)


@pytest.mark.usefixtures("route")
@pytest.mark.parametrize("dim", [1, 3, 44])
@pytest.mark.parametrize("first", [3, 5])
def test_ties_are_counted_as_whole_numbers_count_them(dim, first, device):
    y = np.random.default_rng(3).integers(0, 3, (300, 10, dim))
    y = y[np.ptp(y, axis=1).any(-1)]
    subsets = np.array([np.isin(range(10), each) for each in combinations(range(10), first)])
    squares = np.square((10 * subsets - first) @ y).sum(-1)
    permutations = relabel(make_design(subsets[0]), 1000)
    points = torch.from_numpy(y / 8 + 1000).float()
    outcome = permutation_test(points, permutations, device=device)
    assert permutations.exact
    np.testing.assert_allclose(outcome.p[0], (squares >= squares[:, :1]).mean(1), atol=1e-6)


@pytest.mark.parametrize("manifold", [None, Sphere(4)])
def test_constant_and_broken_voxels_change_nothing_else(manifold, device):
    points = torch.randn(50, 12, 5, generator=torch.Generator().manual_seed(0)) * 0.1
    points[..., 0] = 1
    points = torch.nn.functional.normalize(points, dim=-1)
    broken = points[:3].clone()
    broken[0], broken[1, 3, 2], broken[2, 0, 0] = points[0, 0], torch.nan, torch.inf
    permutations = relabel(make_design(np.arange(12) % 2), 200)
    clean = permutation_test(points, permutations, manifold, device=device)
    mixed = permutation_test(torch.cat([broken, points]), permutations, manifold, device=device)

    assert mixed.usable.tolist() == [False] * 3 + [True] * 50
    assert not mixed.z[0, :3].any()
    assert not mixed.effect[:3].any()
    for ours, expected in (
        (mixed.p[0], clean.p[0]),
        (mixed.pfdr(), clean.pfdr()),
        (mixed.pfwe(), clean.pfwe()),
    ):
        assert torch.equal(ours, torch.cat([torch.ones(3), expected]))


def test_a_test_on_the_sphere_does_not_depend_on_its_axes(device):
    generator, sphere = torch.Generator().manual_seed(0), Sphere(8)
    points = sphere.unchart(0.2 * torch.randn(30, 16, 8, generator=generator))
    turned = sphere.act(torch.randn(sphere.group_dim, generator=generator), points)
    permutations = relabel(make_design(np.arange(16) % 2), 200)
    one, other = (
        permutation_test(x, permutations, sphere, device=device) for x in (points, turned)
    )
    torch.testing.assert_close(one.z, other.z, atol=1e-3, rtol=0)


@pytest.mark.usefixtures("route")
def test_streaming_in_blocks_changes_nothing(monkeypatch):
    points = torch.randn(100, 30, 3, generator=torch.Generator().manual_seed(0))
    permutations, regions = relabel(make_design(np.arange(30) % 2), 300), torch.arange(100) % 7

    def run():
        heights = torch.empty(301, 100, dtype=torch.uint8)
        return permutation_test(
            points, permutations, keep=301, regions=regions, heights=heights
        ), heights

    whole, heights = run()
    monkeypatch.setattr("bids_odfglow.stats.projections._TILE", 16)
    monkeypatch.setattr("bids_odfglow.stats.permutation._CPU_BLOCK_VALUES", 1000)
    monkeypatch.setattr("bids_odfglow.stats.permutation._SLAB_VALUES", 3000)
    for name, value in vars(run()[0]).items():
        torch.testing.assert_close(value, getattr(whole, name), atol=1e-3, rtol=0)
    torch.testing.assert_close(whole.maxima, whole.z.amax(1))
    torch.testing.assert_close(whole.region_sums[2], whole.z[:, 2::7].sum(1))
    assert ((whole.z.clamp_min(0) * 10 - heights - 0.5).abs() < 0.501).all()
