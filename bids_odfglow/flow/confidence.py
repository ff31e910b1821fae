"""From what a few draws say of a peak, to probabilities and cones that hold on held-out voxels."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from bids_odfglow.diffusion.peaks import CONE_SHARE, MATCH_DEGREES, PeakConfidence, nearest_degrees
from bids_odfglow.diffusion.tensor import by_blocks
from bids_odfglow.flow.radius import pinball
from bids_odfglow.geometry.matrices import quadratic_forms

CUES = 7
_MOST_PEAKS_FITTED = 200_000
_RIDGE = 1.0
"""Keeps a calibration on few peaks near the one that it started from."""


def uncalibrated() -> Tensor:
    """Weights (28, 2) that take the draws nearly as they are.

    They are packed quadratic forms of the cues, which give a logit and a log cone.
    """
    weights = torch.zeros(CUES * (CUES + 1) // 2, 2)
    weights[1, 0], weights[2, 1] = 2.0, 0.5
    return weights


def peak_cues(peaks: Tensor, drawn: PeakConfidence, spread: Tensor) -> Tensor:
    """(voxels, 3, cues): what the draws say of each peak, and how high it stands.

    `spread` (voxels,) is the draws' RMS distance from the fibre ODF's shape.
    """
    heights = peaks.norm(dim=-1).clamp_min(1e-3)
    first = torch.zeros_like(heights)
    first[:, 0] = 1
    cues = [
        torch.ones_like(heights),
        drawn.probability - 0.5,
        drawn.cone_degrees.clamp_min(1).log(),
        heights.log(),
        (heights / heights[:, :1]).log(),
        spread.clamp_min(1e-3).log()[:, None].expand_as(heights),
        first,
    ]
    return torch.stack(cues, -1)


def calibrated(peaks: Tensor, cues: Tensor, weights: Tensor) -> PeakConfidence:
    logit, log_cone = by_blocks(lambda x: quadratic_forms(x) @ weights, cues).unbind(-1)
    present = peaks.any(-1)
    cone = log_cone.exp().clamp_max(MATCH_DEGREES)
    return PeakConfidence(logit.sigmoid() * present, cone * present)


def fit_calibration(peaks: Tensor, cues: Tensor, true_peaks: Tensor, start: Tensor) -> Tensor:
    """Logistic regression for whether a peak is true, and quantile regression for its angle."""
    present = peaks.any(-1)
    every = max(1, int(present.sum()) // _MOST_PEAKS_FITTED)
    angles = nearest_degrees(peaks, true_peaks)[present][::every].double().cpu()
    terms, found = quadratic_forms(cues[present][::every].double().cpu()), angles <= MATCH_DEGREES

    def surprise(weights: Tensor) -> Tensor:
        return binary_cross_entropy_with_logits(terms @ weights, found.double(), reduction="sum")

    def misfit(weights: Tensor) -> Tensor:
        excess = angles[found].clamp_min(0.1).log() - (terms @ weights)[found]
        return pinball(excess, CONE_SHARE).sum()

    starts = start.double().cpu().unbind(1)
    return torch.stack([_minimum(surprise, starts[0]), _minimum(misfit, starts[1])], 1).to(start)


@torch.enable_grad()
def _minimum(loss: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=250, line_search_fn="strong_wolfe")

    def evaluate() -> Tensor:
        optimizer.zero_grad()
        value = loss(weights) + _RIDGE * (weights - start).square().sum()
        value.backward()
        return value

    optimizer.step(evaluate)
    return weights.detach()
