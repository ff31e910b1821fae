"""The manual's commands for MRtrix3, on a simulated short scan whose fibres are known."""

import re
import subprocess
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from bids_odfglow.simulate.cohort import simulate_cohort
from bids_odfglow.simulate.options import CohortSettings
from tests.commands import app_here

pytestmark = pytest.mark.needs("tckgen", "tcksift2", "fod2fixel", "sh2peaks")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("tracks")
    simulate_cohort(root / "bids", CohortSettings(participants=2, voxel_size=5, protocol="short"))
    options = "--participant-label", "01", "--correction=none"
    app_here(root / "bids", root / "out", "participant", *options)
    return root / "out" / "sub-01" / "dwi"


def load(folder, name):
    return nib.load(next(folder.glob(name))).get_fdata()


def test_the_manuals_commands_run(folder):
    page = (Path(__file__).parents[2] / "docs" / "tractography.md").read_text(encoding="utf-8")
    script = "".join(re.findall(r"```sh\n(.*?)```", page, re.DOTALL))
    subprocess.run(["bash", "-euo", "pipefail", "-c", script], cwd=folder, check=True)
    for name in ("tracks.tck", "fact.tck"):
        assert len(nib.streamlines.load(folder / name).streamlines) == 2000
    assert {1, 2} <= set(np.unique(load(folder, "count.nii.gz")))


def test_our_peaks_are_those_that_mrtrix_finds(folder):
    fod, mask = (next(folder.glob(x)) for x in ("*glow_param-fod*.gz", "*brain_mask.nii.gz"))
    line = ["sh2peaks", fod, "theirs.nii", "-num", "3", "-mask", mask, "-quiet"]
    subprocess.run(line, cwd=folder, check=True)
    ours, theirs = load(folder, "*param-peaks*.gz")[..., :3], load(folder, "theirs.nii")[..., :3]
    strong = np.linalg.norm(theirs, axis=-1) > 0.2
    strays = np.minimum(*(np.linalg.norm(ours + x, axis=-1) for x in (theirs, -theirs)))
    assert strong.sum() > 1000
    assert np.mean(strays[strong] < 0.02) > 0.97
