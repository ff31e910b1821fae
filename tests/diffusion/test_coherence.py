from dataclasses import replace

import numpy as np
import pytest
import torch

from bids_odfglow.diffusion.coherence import check_gradients
from bids_odfglow.diffusion.gradients import bvec_axes
from tests.scans import SLABS, WHOLE_BRAINS, real_scan

X, Y, Z = np.eye(3)
FAULTS = {
    "negate x": [-X, Y, Z],
    "negate y": [X, -Y, Z],
    "negate z": [X, Y, -Z],
    "swap x and y": [Y, X, Z],
    "swap y and z, then negate y": [X, Z, -Y],
    "put the components in the order z x y": [Y, Z, X],
}


def judge(series, mask, fault=(X, Y, Z)):
    axes = bvec_axes(series.affine)
    table = series.table.rotated(axes @ np.array(fault) @ axes.T)
    return check_gradients(replace(series, table=table), mask, axes)


@pytest.mark.parametrize("name", WHOLE_BRAINS)
@pytest.mark.parametrize("remedy", FAULTS)
def test_a_wrong_table_is_caught_and_its_remedy_named(data, name, remedy):
    verdict = judge(*real_scan(data, name), FAULTS[remedy])
    assert verdict.clearly_wrong
    assert verdict.remedy == remedy


def test_single_slices_name_both_remedies_that_they_cannot_tell_apart(data):
    verdict = judge(*real_scan(data, "multishell/01"), FAULTS["negate y"])
    assert verdict.clearly_wrong
    assert verdict.remedy == "negate x; or else negate y"


@pytest.mark.parametrize("name", [*WHOLE_BRAINS, *SLABS])
def test_a_right_table_passes_whole_and_in_slabs(data, name):
    series, mask = real_scan(data, name)
    assert judge(series, mask).gain == 0
    for thickness in 1, 6:
        for start in range(0, mask.shape[2], 7):
            slab = np.s_[:, :, start : start + thickness]
            assert not judge(replace(series, signal=series.signal[slab]), mask[slab]).clearly_wrong


def test_noise_is_no_evidence(data):
    series, mask = real_scan(data, "clinical/uih")
    noise = torch.rand(series.signal.shape, generator=torch.Generator().manual_seed(0)) + 0.5
    signal = noise * torch.from_numpy(np.where(series.table.b0, 3.0, 1.0)).float()
    assert not judge(replace(series, signal=signal), mask).clearly_wrong
