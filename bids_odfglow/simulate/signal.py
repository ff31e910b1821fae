"""The diffusion signal of tissue, in units of white matter's b0 signal."""

import math
from dataclasses import replace
from functools import cache

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.deconvolution import FOD_ORDER, Response
from bids_odfglow.diffusion.gradients import Floats, GradientTable
from bids_odfglow.geometry.harmonics import degrees_and_phases, harmonics
from bids_odfglow.simulate.tissue import FIBRE_ORDER, Tissue
from bids_odfglow.simulate.waves import like

FLUID_DIFFUSIVITY = 3.0
LESION_DIFFUSIVITY = 1.4
LESION_B0 = 1.9
GREY_NEURITE_SHARE = 0.3


def clean_signal(tissue: Tissue, table: GradientTable) -> Tensor:
    """The noiseless signal (voxels, volumes). `tissue.image` puts it on the grid.

    White matter follows the standard model (Novikov et al. 2019): the fibres' distribution,
    convolved with a stick and a zeppelin. The other tissues are isotropic.
    """
    fibres = tissue.fibres
    bvals = np.where(table.weighted, table.bvals, 0) / 1000
    # A b0's direction is zero. Its kernel is constant, so any unit vector serves.
    directions = np.where(table.weighted[:, None], table.directions, (0, 0, 1))
    basis = like(fibres, harmonics(torch.from_numpy(directions), FIBRE_ORDER))
    signal = fibres.new_empty(len(table), len(fibres))
    for b in np.unique(bvals).tolist():
        volumes = torch.from_numpy(np.flatnonzero(bvals == b)).to(fibres.device)
        isotropic = tissue.shares[:, 1:] @ like(fibres, _isotropic(tissue, b))
        signal[volumes] = torch.addmm(isotropic, basis[volumes], (fibres * _kernel(tissue, b)).T)
    return signal.clamp_min_(0).mul_(tissue.gain).T


def mean_signals(tissue: Tissue, b: float) -> Tensor:
    """The signal (voxels, 4) of each pure tissue at b in s/mm^2, averaged over directions."""
    white = _kernel(tissue, b / 1000)[:, :1] / (4 * math.pi)
    others = like(white, _isotropic(tissue, b / 1000)).expand(len(white), -1)
    return torch.cat([white, others], 1)


def bundle_response(tissue: Tissue, b: float, dispersion: float, purity: float) -> Response:
    """Of one bundle that is packed as this tissue's densest are.

    Its dispersion is in radians. It gives the share `purity` of the signal; the rest is isotropic.
    """
    densest = replace(tissue, axon_share=tissue.axon_share.quantile(0.95)[None])
    degree, phase = degrees_and_phases(FOD_ORDER)
    n = degree[phase == 0].double()
    lobe = ((2 * n + 1) / (4 * math.pi)).sqrt() * (-n * (n + 1) / 2 * dispersion**2).exp()
    lobe[1:] *= purity
    kernels = torch.cat([_kernel(densest, each / 1000) for each in (0, b)]).cpu()
    return Response(np.array([0, b]), (kernels[:, : len(phase)][:, phase == 0] * lobe).numpy())


def _kernel(tissue: Tissue, b: float) -> Tensor:
    """(voxels, 66): 2 pi times the integral of K(t) P_l(t), by the Funk-Hecke theorem."""
    water, inside = tissue.microstructure, tissue.axon_share[:, None]
    nodes, projection = _quadrature()
    squares = like(inside, nodes**2)
    # Tighter packing hinders the water between axons; the setting holds at half and half.
    radial = (2 * water.radial_diffusivity * (1 - inside)).clamp_max(water.axial_diffusivity)
    zeppelin = (-b * (radial + (water.axial_diffusivity - radial) * squares)).exp()
    stick = (-b * water.axon_diffusivity * squares).exp()
    return torch.lerp(zeppelin, stick, inside) @ like(inside, projection)


@cache
def _quadrature() -> tuple[Floats, Floats]:
    """Cosines from 0 to 1, and the matrix that takes a kernel's values there to its factors."""
    nodes, weights = (part[16:] for part in np.polynomial.legendre.leggauss(32))
    legendre = np.polynomial.legendre.legvander(nodes, FIBRE_ORDER)
    return nodes, 4 * np.pi * weights[:, None] * legendre[:, degrees_and_phases(FIBRE_ORDER)[0]]


def _isotropic(tissue: Tissue, b: float) -> list[float]:
    """The signals of grey matter (a ball, and sticks in all directions), fluid and lesion."""
    water = tissue.microstructure
    root = math.sqrt(b * water.axon_diffusivity)
    sticks = math.sqrt(math.pi) * math.erf(root) / (2 * root) if b else 1.0
    ball = math.exp(-b * water.grey_diffusivity)
    return [
        water.grey_b0 * (GREY_NEURITE_SHARE * sticks + (1 - GREY_NEURITE_SHARE) * ball),
        water.fluid_b0 * math.exp(-b * FLUID_DIFFUSIVITY),
        LESION_B0 * math.exp(-b * LESION_DIFFUSIVITY),
    ]
