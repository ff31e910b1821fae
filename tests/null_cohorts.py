"""Cohorts with everything that can fool a permutation test, and no difference between groups."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import ndimage

from bids_odfglow.stats.design import make_design, relabel
from bids_odfglow.stats.multiplicity import tail_share
from bids_odfglow.stats.permutation import permutation_test

SHARED_VARIANCE = {"MZ": 0.8, "sibling": 0.3}


@dataclass(frozen=True, eq=False)
class NullCohort:
    sex: np.ndarray
    age: np.ndarray
    folds: list
    families: list
    kinds: list
    mask: torch.Tensor
    points: torch.Tensor


def null_cohort(seed, dim, pairs=8, side=6):
    """`pairs` of identical twins, as many pairs of siblings, and as many people alone.

    Age moves the data and differs by sex. Each fold has its own offset, noise and share of men.
    The fields are smooth, and their effective dimension varies from voxel to voxel.
    """
    random = np.random.default_rng(seed)
    families = np.repeat(np.arange(3 * pairs), [2] * 2 * pairs + [1] * pairs)
    twin, folds, n = families < pairs, families % 2, len(families)
    chance = np.where(twin, random.random(3 * pairs)[families], random.random(n))
    sex = chance < np.where(folds, 0.65, 0.35)
    age = random.normal(size=3 * pairs)[families] + ~twin * random.normal(size=n) + sex

    def fields(count):
        noise = random.normal(size=(side, side, side, count, dim))
        smooth = ndimage.gaussian_filter(noise, 0.85, axes=(0, 1, 2), mode="wrap")
        return smooth.reshape(-1, count, dim) / smooth.std()

    shared = np.where(twin, SHARED_VARIANCE["MZ"], SHARED_VARIANCE["sibling"])[:, None]
    points = shared**0.5 * fields(3 * pairs)[:, families] + (1 - shared) ** 0.5 * fields(n)
    points = (
        points * (1 + 0.3 * folds[:, None]) + fields(2)[:, folds] + fields(1) * age[:, None] / 2
    )
    points *= np.arange(1, dim + 1) ** -random.uniform(0, 1.5, (side**3, 1, 1))
    kinds = np.where(twin, "MZ", "sibling").tolist()
    mask = torch.ones(side, side, side, dtype=torch.bool)
    points = torch.from_numpy(points).float()
    return NullCohort(sex, age, folds.tolist(), families.tolist(), kinds, mask, points)


def null_p_values(cohort, permutations, seed, families=True, kinds=True):
    """The uncorrected p-map, and the least p after each correction."""
    from bids_odfglow.stats.tfce import enhance

    design = make_design(
        cohort.sex,
        {"age": cohort.age},
        blocks=cohort.folds,
        families=cohort.families if families else None,
        kinds=cohort.kinds if kinds else None,
    )
    drawn = relabel(design, permutations, seed)
    heights = torch.empty(len(drawn), len(cohort.points), dtype=torch.uint8)
    outcome = permutation_test(cohort.points, drawn, heights=heights)
    maxima = enhance(heights, cohort.mask).maxima
    least = {
        "pfdr": outcome.pfdr().min(),
        "pfwe": outcome.pfwe().min(),
        "ptfce": tail_share(maxima[:1], maxima),
    }
    return outcome.p[0].numpy(), {name: float(p) for name, p in least.items()}
