from collections import Counter

from bids_odfglow.stats.folds import assign_folds

FAMILIES = {f"{n:04}": f"family{n // 3 if n < 600 else n}" for n in range(1065)}


def test_families_stay_together_and_long_scans_are_shared_evenly():
    long = set(list(FAMILIES)[::7])
    folds = assign_folds(FAMILIES, long, 3, None, seed=0)
    assert len({(family, folds[label]) for label, family in FAMILIES.items()}) == 200 + 465
    sizes = Counter(folds[label] for label in long)
    assert sorted(sizes) == [0, 1, 2]
    assert max(sizes.values()) - min(sizes.values()) <= 1


def test_the_order_of_files_does_not_matter_and_the_seed_does():
    folds = assign_folds(FAMILIES, set(FAMILIES), 2, None, seed=0)
    assert assign_folds(dict(reversed(FAMILIES.items())), set(FAMILIES), 2, None, seed=0) == folds
    assert assign_folds(FAMILIES, set(FAMILIES), 2, None, seed=1) != folds


def test_a_fifth_of_hcp_is_the_papers_split():
    assert Counter(assign_folds(FAMILIES, set(FAMILIES), 2, 0.2, 0).values()) == {0: 213, None: 852}


def test_a_split_leaves_someone_on_each_side():
    pair = {"a": "a", "b": "b"}
    for fraction in (0.01, 0.99):
        assert set(assign_folds(pair, set(pair), 2, fraction, 0).values()) == {0, None}
