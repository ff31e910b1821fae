import subprocess
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bids_odfglow.geometry.odf import ROOT_SPHERE, amplitudes_of_tensor, root_of_amplitudes
from bids_odfglow.io.formats.images import read_image, write_image
from bids_odfglow.records.group import Contrast, Member
from bids_odfglow.records.scans import ScanName
from bids_odfglow.records.template import Normalized
from bids_odfglow.steps.group.means import average_groups

FIBRES = {"a/b": [0.6, 0.8, 0.0], "c": [0.0, 0.6, -0.8]}
SPREAD = 0.1


def averaged(folder, time):
    """Each group is a pair on either side of one ODF. The second voxel is broken."""
    members, normalized = [], []
    for level, fibre in FIBRES.items():
        tensor = (np.eye(3) + 3 * np.outer(fibre, fibre))[np.triu_indices(3)]
        mean = root_of_amplitudes(amplitudes_of_tensor(torch.from_numpy(tensor).float()))
        for step in (SPREAD, -SPREAD):
            point = ROOT_SPHERE.exp(mean, ROOT_SPHERE.tangent(mean, step * torch.eye(44)[30]))
            name = ScanName(str(len(members)))
            np.save(path := folder / f"{name}.npy", torch.stack([point, point * torch.nan]))
            members.append(Member(name, level, ""))
            normalized.append(Normalized(name, {"generated": path}))
    mask = write_image(folder / "mask.nii", torch.ones(2, 1, 1).bool(), np.eye(4))
    space = SimpleNamespace(coverage=SimpleNamespace(mask=mask), normalized=normalized)
    contrast = Contrast("x", tuple(FIBRES), (), tuple(members))
    return average_groups("generated", space, contrast, time, 0, folder, torch.device("cpu")).groups


@pytest.mark.parametrize("time", [None, 0.01])
def test_the_spread_is_the_participants_distance_from_their_mean(time, tmp_path):
    for group in averaged(tmp_path, time):
        assert read_image(group.spread.path).flatten().tolist() == pytest.approx([SPREAD, 0], 1e-3)
        assert not read_image(group.odf.path)[1].any()
        assert "synthetic" in group.odf.sidecar.read_text()


@pytest.mark.needs("sh2peaks")
def test_mrtrix_finds_each_groups_fibre(tmp_path):
    for group in averaged(tmp_path, None):
        peaks = tmp_path / "peaks.nii"
        subprocess.run(
            ["sh2peaks", "-quiet", "-force", "-num", "1", group.odf.path, peaks], check=True
        )
        peak = read_image(peaks)[0, 0, 0].numpy()
        assert abs(peak @ FIBRES[group.level]) / np.linalg.norm(peak) > 0.999
