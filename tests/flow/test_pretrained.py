"""The shipped model, on simulated brains that it has not seen."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch

from bids_odfglow import api
from bids_odfglow.diffusion.accuracy import angular_correlation
from bids_odfglow.diffusion.csd import fit_csd
from bids_odfglow.diffusion.noise import with_noise
from bids_odfglow.diffusion.odf import fit_csa
from bids_odfglow.diffusion.series import Series
from bids_odfglow.flow.inputs import LongScan
from bids_odfglow.geometry.odf import odf_distance
from bids_odfglow.models.prediction import nearest_learned, wanted_of
from bids_odfglow.simulate.protocols import protocol_table
from bids_odfglow.simulate.signal import clean_signal
from bids_odfglow.simulate.tissue import centred_grid, draw_tissue
from workflows.pretraining.scans import lifelike_anatomy

SHAPE, AFFINE = centred_grid(4.0, (24, 24, 10), (0, -18, 20))
LONG = protocol_table("4x0,45x1200", 1)


@cache
def tissue():
    return draw_tissue(lifelike_anatomy(3 * 10**6), SHAPE, AFFINE)


def scanned(table, snr, seed=0):
    clean = tissue().image(clean_signal(tissue(), table))
    return with_noise(clean, snr, torch.Generator().manual_seed(seed))


@cache
def predicted(protocol="1x0,20x1200", snr=30):
    table = protocol_table(protocol)
    fit = api.fit(Series(scanned(table, snr), AFFINE, table), tissue().brain)
    return fit, api.Model.load().generate_from_signal(fit)


def white(image):
    return torch.as_tensor(image)[tissue().white_matter & tissue().brain]


def test_its_fibres_beat_deconvolution_and_its_own_from_tensors():
    fit, made = predicted()
    brain = tissue().brain

    def deconvolved(signal, table):
        return torch.zeros(*SHAPE, 45).index_put((brain,), fit_csd(signal[brain], table))

    truth = white(deconvolved(scanned(LONG, 1e4), LONG))
    blind = api.Model.load().generate(fit.tensors, fit.mask, AFFINE).fods
    ours, from_tensors, csd = (
        angular_correlation(white(x), truth).mean()
        for x in (made.fods, blind, deconvolved(fit.scan.signal, fit.scan.table))
    )
    assert ours > max(csd + 0.03, from_tensors + 0.01)
    assert (white(made.fods)[:, 0] / truth[:, 0]).median().item() == pytest.approx(1, abs=0.12)


def test_fluid_has_hardly_any_fibres():
    fluid = tissue().image(tissue().shares[:, 2] > 0.95).numpy()
    assert fluid.sum() > 10
    assert np.median(predicted()[1].density[fluid]) < 0.1


def test_the_radius_holds_and_follows_the_noise():
    """This scanner is ideal, so the margin for real ones makes the radius generous."""
    radii = []
    for snr in (10, 30, 80):
        made = predicted(snr=snr)[1]
        distance = odf_distance(white(made.odfs), fit_csa(white(scanned(LONG, snr, 1)), LONG))
        radii.append(white(made.radius).mean())
        assert (distance < white(made.radius)).float().mean() > 0.85
        assert radii[-1] < 2.5 * distance.mean()
    assert radii[0] > 1.5 * radii[1] > 1.7 * radii[2]


def test_dead_slices_in_a_mask_do_not_shrink_the_radius_beside_them():
    fit, made = predicted()
    signal = fit.scan.signal.clone()
    signal[:, :, :2] = 0
    damaged = api.fit(Series(signal, AFFINE, fit.scan.table), fit.mask)
    radius = api.Model.load().generate_from_signal(damaged).radius
    assert radius[:, :, 2].mean() > 0.9 * made.radius[:, :, 2].mean()


def test_a_fine_tuned_model_is_asked_for_the_long_scan_that_it_learned():
    learned = LongScan("shore", 240, 2100)
    card = replace(api.Model.load().card, odf_kinds=("shore",), long_scans=(learned,))
    table = protocol_table("short")
    assert wanted_of(card, table, np.arange(len(table)), np.arange(0)) == learned
    assert nearest_learned(card) == learned
