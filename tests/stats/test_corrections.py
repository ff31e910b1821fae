import subprocess

import numpy as np
import pytest
import torch
from scipy import ndimage, stats

from bids_odfglow.stats.multiplicity import false_discovery
from bids_odfglow.stats.regions import clusters, region_tests


@pytest.fixture(scope="module")
def enhance():
    return pytest.importorskip("bids_odfglow.stats.tfce").enhance


def height_by_height(steps):
    """TFCE as Smith and Nichols define it, of a volume of z in tenths."""
    scores = np.zeros(steps.shape)
    for step in range(1, int(steps.max()) + 1):
        labels = ndimage.label(steps >= step)[0]
        scores += (labels > 0) * np.bincount(labels.ravel())[labels] ** 0.5 * (step / 10) ** 2 / 10
    return scores


def test_tfce_equals_its_definition(enhance):
    random = np.random.default_rng(0)
    mask = random.random((12, 9, 7)) < 0.85
    smooth = [ndimage.gaussian_filter(random.normal(size=mask.shape), s) for s in (0, 1, 2)]
    volumes = [*(20 * field / field.std() for field in smooth), mask * 0, mask * 255]
    steps = np.array([(volume.clip(0, 255) * mask).astype(np.uint8) for volume in volumes])
    enhanced = enhance(torch.from_numpy(steps[:, mask].copy()), torch.from_numpy(mask))
    expected = np.array([height_by_height(volume)[mask] for volume in steps])
    for row, scores in enumerate(expected):
        np.testing.assert_allclose(enhanced.scores(row), scores, rtol=1e-5)
    np.testing.assert_allclose(enhanced.p(), (expected.max(1) >= expected[0, :, None]).mean(1))


@pytest.mark.needs("mrclusterstats")
def test_tfce_equals_mrtrix(enhance, tmp_path):
    from bids_odfglow.io.formats.images import read_image, write_image

    random, groups = np.random.default_rng(0), np.arange(12) % 2
    mask = torch.from_numpy(random.random((10, 9, 8)) < 0.9)
    for number in range(12):
        volume = ndimage.gaussian_filter(random.normal(size=mask.shape), 1)
        write_image(tmp_path / f"{number}.nii", torch.from_numpy(volume), np.eye(4))
    write_image(tmp_path / "mask.nii", mask, np.eye(4))
    (tmp_path / "files").write_text("".join(f"{number}.nii\n" for number in range(12)))
    np.savetxt(tmp_path / "design", np.column_stack([np.ones(12), groups]))
    (tmp_path / "contrast").write_text("0 1\n")
    for command in (
        "mrclusterstats files design contrast mask.nii mr_ -notest",
        "mrconvert mr_Zstat.mif z.nii",
        "mrconvert mr_tfce.mif tfce.nii",
    ):
        subprocess.run([*command.split(), "-quiet"], cwd=tmp_path, check=True)
    z, theirs = (read_image(tmp_path / f"{name}.nii")[..., 0][mask] for name in ("z", "tfce"))
    ours = enhance((z * 10).clamp_min(0).byte()[None], mask).scores()
    assert theirs.max() > 100
    # MRtrix3 leaves the step's width out of the sum.
    torch.testing.assert_close(ours, theirs / 10, rtol=1e-4, atol=1e-6)


def test_false_discovery_equals_scipy(device):
    p = torch.from_numpy(np.random.default_rng(0).integers(1, 40, 500) ** 2 / 1600).float()
    ours = false_discovery(p.to(device)).cpu()
    np.testing.assert_allclose(ours, stats.false_discovery_control(p.double()), rtol=1e-6)


def test_regions_are_compared_on_their_own_scales():
    sums = torch.randn(3, 1000, generator=torch.Generator().manual_seed(0))
    sums[:, 0] = torch.tensor([6.0, 0.0, 2.0])
    tests = region_tests(sums * torch.tensor([[1.0], [100.0], [10.0]]))
    assert tests.pfwe[0] == 0.001
    assert tests.p[1] == pytest.approx(0.5, abs=0.05)
    assert tests.pfwe[2] == pytest.approx(1 - stats.norm.cdf(2) ** 3, abs=0.025)


def test_clusters_join_by_faces_and_come_largest_first():
    volume = torch.tensor([[[1, 0, 0], [0, 1, 1], [0, 0, 1]]]).bool()
    mask = torch.ones_like(volume)
    mask[0, 0, 1] = False
    assert [c.tolist() for c in clusters(volume[mask], mask)] == [[3, 4, 7], [0]]
    assert clusters(torch.zeros(8, dtype=torch.bool), mask) == []
