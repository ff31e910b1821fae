import csv
from dataclasses import replace

import numpy as np
import torch
from PIL import Image
from scipy.ndimage import gaussian_filter

from bids_odfglow.flow.presets import Schedule
from bids_odfglow.geometry.matrices import unpack
from workflows.textures.learned_chart import STREAM
from workflows.textures.textures import local_covariances, run


def write_textures(folder, count):
    """Coloured grain, whose coarseness and direction differ from picture to picture."""
    random = np.random.default_rng(0)
    for number in range(count):
        grain = gaussian_filter(random.normal(size=(80, 80)), random.uniform(0.7, 3, 2))
        colours = np.tanh(grain / grain.std())[..., None] * random.uniform(20, 70, 3)
        picture = colours + random.uniform(90, 160, 3) + random.normal(0, 2, colours.shape)
        Image.fromarray(picture.astype(np.uint8)).save(folder / f"{number}.png")


def test_local_covariances_are_numpys():
    picture = torch.rand(5, 5, 3, generator=torch.Generator().manual_seed(0))
    expected = np.cov(picture[1:4, 1:4].reshape(9, 3).T, bias=True) + 1e-4 * np.eye(3)
    np.testing.assert_allclose(unpack(local_covariances(picture)[2, 2]), expected, atol=1e-6)


def test_the_flow_keeps_detail_that_a_64_dimensional_chart_loses(tmp_path):
    write_textures(tmp_path, 6)
    schedule = Schedule(steps=5, patches=1, patch_size=64, distance_weight=0)
    run(tmp_path, tmp_path / "out", schedule, 0.7, replace(STREAM, coupling_width=8))
    with (tmp_path / "out" / "scores.tsv").open() as file:
        chart, glow = (float(row["sharpness"]) for row in csv.DictReader(file, delimiter="\t"))
    assert chart < 0.8 < glow
    assert Image.open(tmp_path / "out" / "textures.png").size == (64, 3 * 64)
