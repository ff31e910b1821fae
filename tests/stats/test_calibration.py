"""Under the null hypothesis, p-values are uniform and z is normal."""

import numpy as np
import pytest
import torch
from scipy import stats

from bids_odfglow.stats.design import make_design, relabel
from bids_odfglow.stats.permutation import permutation_test
from tests.null_cohorts import null_cohort, null_p_values

COHORTS = 200


def null_results(dim, **ignoring):
    pytest.importorskip("numba")
    results = [
        null_p_values(null_cohort(seed, dim, side=5), 200, seed, **ignoring)
        for seed in range(COHORTS)
    ]
    least = {name: np.array([each[name] for _, each in results]) for name in ("pfwe", "ptfce")}
    return np.array([p for p, _ in results]), least


@pytest.mark.parametrize("dim", [1, 6])
def test_p_is_uniform_despite_age_folds_and_twins(dim):
    p, least = null_results(dim)
    assert (p < 0.05).mean() == pytest.approx(0.05, abs=0.008)
    low, high = stats.binom.interval(0.99, COHORTS, 0.05)
    for values in least.values():
        assert low <= (values < 0.05).sum() <= high
    for values in (p[:, 0], *least.values()):
        assert stats.kstest(values, "uniform").pvalue > 0.005


def test_these_cohorts_do_fool_a_test_that_ignores_families():
    _, least = null_results(6, families=False)
    assert (least["ptfce"] < 0.05).sum() > stats.binom.interval(0.99, COHORTS, 0.05)[1]


@pytest.mark.parametrize(("dim", "varying"), [(1, 1), (44, 1), (44, 5), (44, 44)])
def test_z_has_a_normal_tail_whatever_the_effective_dimension(dim, varying, device):
    points = torch.randn(200, 60, dim, generator=torch.Generator().manual_seed(0))
    points[..., varying:] = 0
    permutations = relabel(make_design(np.arange(60) % 2), 2000)
    z = permutation_test(points, permutations, keep=2000, device=device).z
    # For one dimension, the cube root of a chi-square is itself 0.12 and 0.18 off.
    for tail in (0.05, 0.001):
        assert z.quantile(1 - tail).item() == pytest.approx(stats.norm.isf(tail), abs=0.2)
