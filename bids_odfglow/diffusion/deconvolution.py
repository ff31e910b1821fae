"""Constrained spherical deconvolution with given responses, for all voxels at once."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import leaky_relu_

from bids_odfglow.diffusion.gradients import Floats, GradientTable
from bids_odfglow.diffusion.tensor import by_blocks
from bids_odfglow.geometry.harmonics import (
    degrees_and_phases,
    harmonics,
    spiral_directions,
)

FOD_ORDER = 8

_CONSTRAINTS = 300
_NEGATIVITY = 50 / _CONSTRAINTS
_RIDGE = 2e-4
"""These three are the defaults of MRtrix3's `dwi2fod csd`."""
_TOLERANCE = 1e-2
"""A bound on the solver's error. The error itself is several times smaller."""

# These set only how soon the multi-tissue solver converges, and not to what.
_MULTI_TISSUE_STEPS = 150
_MULTI_TISSUE_COUPLING = 6e-3
_MULTI_TISSUE_RELAXATION = 0.9
_ISOTROPIC_WEIGHT = 5.0


@dataclass(frozen=True, eq=False)
class Response:
    """One tissue's signal about the z axis, in the scan's units, as MRtrix3's text files hold it.

    `coefficients` (b-values, orders) are zonal harmonics of order 0, 2, ..., with one column for
    an isotropic tissue. `bvals` rise, from the b0's.
    """

    bvals: Floats
    coefficients: Floats

    def at(self, bvals: Floats) -> Floats:
        """The coefficients at any b-values: the size decays exponentially, the shape linearly."""
        from scipy.interpolate import make_interp_spline

        size = self.coefficients[:, :1]
        log_size, shape = (
            make_interp_spline(self.bvals, values, k=1)(bvals)
            for values in (np.log(size), self.coefficients / size)
        )
        return np.asarray(np.exp(log_size) * shape)

    def design(self, table: GradientTable) -> Tensor:
        """The matrix (volumes, harmonics) that convolves a distribution of this tissue."""
        coefficients = torch.from_numpy(self.at(table.bvals * table.weighted))
        order = 2 * (coefficients.shape[1] - 1)
        degree = degrees_and_phases(order)[0]
        kernel = coefficients[:, degree // 2] * (4 * math.pi / (2 * degree.double() + 1)).sqrt()
        return harmonics(torch.from_numpy(table.directions), order) * kernel


def deconvolve(signal: Tensor, table: GradientTable, white: Response) -> Tensor:
    """Fibre ODFs (voxels, 45) from the weighted volumes (Tournier et al. 2007).

    Negative lobes are penalised, and a small ridge settles what too few directions leave open.
    """
    design = white.design(table) * torch.from_numpy(table.weighted)[:, None]
    normal = design.T @ design
    size = normal[0, 0].item()
    normal += _RIDGE * size * torch.eye(len(normal))
    amplitudes = harmonics(spiral_directions(_CONSTRAINTS), FOD_ORDER)
    penalty = _NEGATIVITY**2 * size / table.weighted.sum()
    # The splitting contracts fastest when its coupling lies midway, on a log scale, between the
    # penalty and the data's weakest curvature, and this is the rate that it then has.
    weakest = torch.linalg.eigvalsh(normal)[0].item() * 4 * math.pi / _CONSTRAINTS
    coupling = math.sqrt(weakest * penalty)
    rate = (penalty - coupling) / (penalty + coupling)
    steps = math.ceil(math.log(_TOLERANCE) / math.log(max(abs(rate), 0.5)))
    return _solve(signal, design, normal, amplitudes * math.sqrt(coupling), -rate, 1.0, steps)


def deconvolve_tissues(
    signal: Tensor, table: GradientTable, white: Response, *isotropic: Response
) -> Tensor:
    """The fibre ODF's 45 harmonics, then one for each other tissue (Jeurissen et al. 2014).

    This is least squares on all volumes, with no tissue negative in any direction.
    """
    design = torch.cat([tissue.design(table) for tissue in (white, *isotropic)], 1)
    normal = design.T @ design
    size = design[torch.from_numpy(table.weighted), 0].square().sum()
    fibres = harmonics(spiral_directions(_CONSTRAINTS), FOD_ORDER)
    amplitudes = torch.block_diag(
        fibres * math.sqrt(4 * math.pi / _CONSTRAINTS),
        _ISOTROPIC_WEIGHT * torch.eye(len(isotropic)),
    ) * math.sqrt(_MULTI_TISSUE_COUPLING * size)
    return _solve(
        signal, design, normal, amplitudes, -1.0, _MULTI_TISSUE_RELAXATION, _MULTI_TISSUE_STEPS
    )


def _solve(
    signal: Tensor,
    design: Tensor,
    normal: Tensor,
    amplitudes: Tensor,
    reflection: float,
    relaxation: float,
    steps: int,
) -> Tensor:
    """Minimise x' N x - 2 s' D x + w |min(A x, 0)|^2 by splitting (Lions and Mercier 1979).

    N is `normal`, D `design`, A `amplitudes`, and `reflection` is (1 - w) / (1 + w), so that -1
    forbids negative amplitudes outright. Active sets would need a factorisation for each voxel at
    each step. Here all voxels share one, and a step is two matrix products.
    """
    inverse = torch.linalg.inv(normal + amplitudes.T @ amplitudes)
    from_signal, from_amplitudes, to_amplitudes = (
        matrix.to(signal.device, torch.float32).contiguous()
        for matrix in (design @ inverse, amplitudes @ inverse, amplitudes.T)
    )

    def solve(part: Tensor) -> Tensor:
        solution = start = part.float().nan_to_num(0, 0, 0) @ from_signal
        state = start @ to_amplitudes
        for _ in range(steps):
            reflected = leaky_relu_(state if relaxation == 1 else state.clone(), reflection)
            solution = torch.addmm(start, reflected, from_amplitudes)
            reflected.addmm_(solution, to_amplitudes, beta=-1, alpha=2)
            if relaxation != 1:
                state.lerp_(reflected, relaxation)
        return solution

    rows = 2**17 if signal.is_cuda else 400
    return by_blocks(lambda block: torch.cat([solve(part) for part in block.split(rows)]), signal)
