"""How a prediction from a short scan is scored against the directions that it left out."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.ndimage import gaussian_filter
from torch import Tensor
from torch.nn.functional import normalize

from bids_odfglow.diffusion import accuracy
from bids_odfglow.diffusion.peaks import find_peaks
from bids_odfglow.diffusion.tensor import (
    fractional_anisotropy,
    mean_diffusivity,
    principal_directions,
)
from bids_odfglow.geometry import odf

SINGLE_FIBRE_FA = 0.6
ACROSS_DEGREES = 45
FLUID_DIFFUSIVITY = 2e-3


@dataclass(frozen=True, eq=False)
class Reference:
    """Rows of white matter: two fits to the volumes left out, and the short scan's tensors."""

    odf: Tensor
    fod: Tensor
    short_tensors: Tensor


@dataclass(frozen=True, eq=False)
class Prediction:
    """The same rows, of whatever a method gives."""

    odf: Tensor | None = None
    fod: Tensor | None = None
    radius: Tensor | None = None


def score(prediction: Prediction, reference: Reference) -> dict[str, float]:
    """A method with no fibre ODF has its ODF, less the minimum, stand in for one."""
    scores, fod = {}, prediction.fod
    if prediction.odf is not None:
        distance = odf.odf_distance(prediction.odf, reference.odf)
        own = odf.amplitude_distance(
            odf.analytic_amplitudes(reference.short_tensors), odf.amplitudes_of_odf(reference.odf)
        )
        scores["share"] = float(distance.mean() / own.mean())
        if prediction.radius is not None:
            scores["coverage"] = float((distance <= prediction.radius).float().mean())
        if fod is None:
            fod = accuracy.less_minimum(prediction.odf)
    # A voxel that a method leaves empty counts against it.
    acc = accuracy.angular_correlation(fod, reference.fod).nan_to_num(0).mean()
    crossings = accuracy.crossing_detection(find_peaks(fod), find_peaks(reference.fod))
    return scores | {
        "ACC": float(acc),
        "F1": crossings.f1,
        "found": crossings.recall,
        "true": crossings.precision,
    }


@dataclass(frozen=True, eq=False)
class Brain:
    """The whole scan's `mask` and `white` matter (x, y, z), and `tensors` (x, y, z, 6)."""

    mask: Tensor
    white: Tensor
    tensors: Tensor
    affine: Tensor


def score_tracks(
    tracks: list[np.ndarray], reference: list[np.ndarray], brain: Brain
) -> dict[str, float]:
    """Both are streamlines (points, 3) in scanner coordinates.

    `across` is a share of the steps in strong single fibres, and `fluid` of all steps. `density`
    is the correlation of the two track densities over the brain, each smoothed by one voxel.
    """
    (voxels, steps), tensors = _steps(tracks, brain), brain.tensors.flatten(0, 2)
    single = (fractional_anisotropy(tensors) > SINGLE_FIBRE_FA)[voxels]
    cosines = (steps[single] * principal_directions(tensors[voxels[single]])).sum(-1).abs()
    densities = [_density(each, brain) for each in (voxels, _steps(reference, brain)[0])]
    return {
        "across": float((cosines < np.cos(np.radians(ACROSS_DEGREES))).float().mean()),
        "fluid": float((mean_diffusivity(tensors)[voxels] > FLUID_DIFFUSIVITY).float().mean()),
        "density": float(np.corrcoef(densities)[0, 1]),
    }


def _steps(tracks: list[np.ndarray], brain: Brain) -> tuple[Tensor, Tensor]:
    """The flat index of the voxel that holds each step's middle, and the step's direction."""
    starts = np.concatenate([track[:-1] for track in tracks])
    ends = np.concatenate([track[1:] for track in tracks])
    to_voxels = np.linalg.inv(brain.affine.numpy())
    places = ((starts + ends) / 2 @ to_voxels[:3, :3].T + to_voxels[:3, 3]).round().astype(int)
    voxels = np.ravel_multi_index(places.T, brain.mask.shape, mode="clip")
    return torch.from_numpy(voxels), normalize(torch.from_numpy(ends - starts), dim=-1)


def _density(voxels: Tensor, brain: Brain) -> np.ndarray:
    counts = voxels.bincount(minlength=brain.mask.numel()).view(brain.mask.shape)
    return gaussian_filter(counts.double().numpy(), 1)[brain.mask.numpy()]
