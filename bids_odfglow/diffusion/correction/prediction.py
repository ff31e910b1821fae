"""Predicting a volume from the others of its shell (Andersson and Sotiropoulos 2015).

A voxel's signal is a Gaussian process on the sphere: an unknown mean, harmonics of orders 2 and 4,
and noise. All voxels share the variances, so a prediction is a weighted sum of volumes.
"""

import itertools

import numpy as np
from scipy.special import eval_legendre
from torch import Tensor

from bids_odfglow.diffusion.gradients import Floats

# Variances of orders 2 and 4 as multiples of the noise's.
_CANDIDATES = [
    (second, second * share)
    for second, share in itertools.product((0.1, 0.3, 1.0, 3.0, 10.0), (0.03, 0.2))
]


def mean_covariance(count: int) -> Floats:
    """The covariance under which every direction is alike."""
    return 1e4 + np.eye(count)


def fit_covariance(directions: Floats, signal: Tensor) -> Floats:
    """The covariance (volumes, volumes) that best predicts signal (volumes, points) left out."""
    centred = signal - signal.mean(0)
    moments = (centred @ centred.T).double().cpu().numpy()
    cosines = directions @ directions.T
    orders = np.stack([eval_legendre(2, cosines), eval_legendre(4, cosines)], -1)

    def error(covariance: Floats) -> float:
        residuals = left_out_residuals(covariance)
        return float((residuals @ moments * residuals).sum())

    flat = mean_covariance(len(directions))
    return min([flat, *(flat + orders @ variances for variances in _CANDIDATES)], key=error)


def left_out_residuals(covariance: Floats) -> Floats:
    """The matrix that takes volumes to their differences from what the others predict."""
    precision = np.linalg.inv(covariance)
    return precision / precision.diagonal()[:, None]
