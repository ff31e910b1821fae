"""The signal and its noise, and the protocols that measure it."""

import numpy as np
import pytest
import torch
from dipy.core.gradients import gradient_table
from dipy.sims.voxel import single_tensor
from scipy.stats import kstest, rice
from torch.testing import assert_close

from bids_odfglow.diffusion.noise import with_noise
from bids_odfglow.errors import SettingsError
from bids_odfglow.geometry.harmonics import harmonics
from bids_odfglow.simulate.anatomy import Microstructure
from bids_odfglow.simulate.options import parse_protocol
from bids_odfglow.simulate.protocols import protocol_table
from bids_odfglow.simulate.signal import clean_signal
from bids_odfglow.simulate.tissue import FIBRE_ORDER, Tissue


def test_a_fibre_beside_fluid_gives_dipys_stick_zeppelin_and_ball(device):
    table, water = protocol_table("multishell"), Microstructure()
    axis = torch.tensor([[2.0, -1.0, 2.0]]) / 3
    rows = torch.tensor([[0.8, 0, 0.2, 0]]), 0.8 * harmonics(axis, FIBRE_ORDER)
    parts = (torch.ones(1, 1, 1, dtype=torch.bool), *rows, torch.tensor([0.5]), torch.tensor([2.0]))
    signal = clean_signal(Tissue(*(part.to(device) for part in parts), water), table)

    def compartment(along, across):
        vectors = np.linalg.svd(axis.double().numpy())[2].T
        theirs = gradient_table(table.bvals, bvecs=table.directions)
        return single_tensor(theirs, evals=np.array([along, across, across]) / 1000, evecs=vectors)

    stick = compartment(water.axon_diffusivity, 0)
    zeppelin = compartment(water.axial_diffusivity, water.radial_diffusivity)
    expected = 2 * (0.4 * stick + 0.4 * zeppelin + 0.2 * water.fluid_b0 * compartment(3, 3))
    assert_close(signal[0].cpu(), torch.from_numpy(expected).float(), atol=2e-3, rtol=0)


@pytest.mark.parametrize("signal", [0.0, 0.15])
def test_noise_is_rician(signal, device):
    clean = torch.full((5000,), signal, device=device)
    noisy = with_noise(clean, 10, torch.Generator(device).manual_seed(0))
    assert kstest(noisy.cpu(), rice(10 * signal, scale=0.1).cdf).pvalue > 0.001


def test_the_hcp_protocol_has_its_shells_well_spread():
    table = protocol_table("hcp")
    assert np.array_equal(np.flatnonzero(table.b0), np.arange(0, 288, 16))
    assert [(len(s), table.bvals[s[0]]) for s in table.shells()] == [
        (90, 1000),
        (90, 2000),
        (90, 3000),
    ]
    for shell in table.shells():
        cosines = np.abs(np.triu(table.directions[shell] @ table.directions[shell].T, 1))
        assert np.degrees(np.arccos(cosines.max())) > 14


def test_six_directions_form_an_icosahedron():
    directions = protocol_table("1x0,6x1000").directions[1:]
    assert np.allclose(np.abs(directions @ directions.T)[np.triu_indices(6, 1)], 5**-0.5, atol=0.01)


@pytest.mark.parametrize("typed", ["single", " Single ", "5x0,60x1500", "5 X 0 + 60 x 1500"])
def test_a_protocol_may_be_typed_in_several_ways(typed):
    assert parse_protocol(typed) == [(5, 0), (60, 1500)]


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        ("", "must be one of"),
        ("5x0,60x-1", "must be one of"),
        ("0x0,60x1000", "must be one of"),
        ("60x1000", "needs a b0"),
        ("1x0,5x1000", "6 weighted"),
        ("1x0,1000x60", "may have 1000 volumes"),
        ("1x0,30x1000,30x9000", "b up to 5000"),
        ("1x0,30x1", "in s/mm"),
    ],
)
def test_a_protocol_that_cannot_be_scanned_is_refused(typed, message):
    with pytest.raises(SettingsError, match=message):
        parse_protocol(typed)
