"""Fibre ODFs of a scan: CSD for one shell, and multi-tissue CSD for several."""

import numpy as np
from torch import Tensor

from bids_odfglow.diffusion.deconvolution import FOD_ORDER, deconvolve, deconvolve_tissues
from bids_odfglow.diffusion.gradients import GradientTable
from bids_odfglow.diffusion.response import Responses, estimate_responses
from bids_odfglow.geometry.harmonics import harmonic_count

_B_RATIO = 1.4
_FLUID_DECAY = 0.6


def is_multi_tissue(table: GradientTable) -> bool:
    """Whether the shells lie far enough apart to tell tissues by their decay."""
    bvals = [table.bvals[shell].mean() for shell in table.shells()]
    return bool(bvals[-1] >= _B_RATIO * bvals[0])


def fit_csd(signal: Tensor, table: GradientTable, responses: Responses | None = None) -> Tensor:
    """Fibre ODFs (voxels, 45) from signal (voxels, volumes), in MRtrix3's basis and on its scale.

    A voxel whose signal is the white-matter response integrates to 1. Without `responses`, the
    voxels must be a whole brain or slab, from which they are then estimated.
    """
    responses = responses or estimate_responses(signal, table)
    if not is_multi_tissue(table):
        return deconvolve(signal, table, responses.white)
    tissues = deconvolve_tissues(signal, table, responses.white, responses.grey, responses.fluid)
    return tissues[:, : harmonic_count(FOD_ORDER)].contiguous()


def tissue_share(signal: Tensor, table: GradientTable, responses: Responses) -> Tensor:
    """The share (voxels,) of the weighted signal that is not fluid's.

    The b0s' mean and the others' are each a mixture of white matter's and fluid's.
    """
    averages = table.averaging()
    bvals = table.bvals * table.weighted
    pure = np.stack(
        [each.at(bvals)[:, 0] @ averages for each in (responses.white, responses.fluid)]
    )
    if pure[1, 1] / pure[1, 0] > _FLUID_DECAY * pure[0, 1] / pure[0, 0]:
        # What decays fastest in this scan is still tissue.
        return signal.new_ones(len(signal))
    means = signal @ signal.new_tensor(averages)
    tissue = means @ signal.new_tensor(np.linalg.inv(pure)[:, 0] * pure[0, 1])
    return (tissue / means[:, 1]).nan_to_num(0).clamp(0, 1)
