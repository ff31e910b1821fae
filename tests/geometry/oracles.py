"""Independent answers for the geometry: geomstats, series, and standard errors."""

import math

import numpy as np
import torch
from scipy.linalg import expm
from scipy.special import eval_gegenbauer

from bids_odfglow.geometry.matrices import pack, unpack
from bids_odfglow.geometry.sphere import Sphere

REPLICATES = 16
STANDARD_ERRORS = 4.1
"""Student's t with 15 degrees of freedom exceeds this once in a thousand."""


def seeded(seed=0):
    return torch.Generator().manual_seed(seed)


def assert_estimates(estimate, truth, bias=0.0, *, within):
    """`estimate(generator)` equals the truth, up to its standard error and a bound on its bias.

    The tolerance must itself be `within` a size that would show a real fault.
    """
    values = torch.stack([estimate(seeded(seed)) for seed in range(REPLICATES)])
    tolerance = STANDARD_ERRORS * values.std(0) / math.sqrt(REPLICATES) + bias + 1e-9
    assert (tolerance < within).all(), tolerance
    assert ((values.mean(0) - truth).abs() <= tolerance).all(), (values.mean(0), truth, tolerance)


def geomstats_mean(manifold, **optimizer):
    """geomstats' Frechet mean, as a function of our points (k, size) and weights (k,)."""
    # geomstats 2.8 imports a name that NumPy 2.4 dropped.
    vars(np).setdefault("trapz", np.trapezoid)
    from geomstats.geometry.hypersphere import Hypersphere
    from geomstats.geometry.spd_matrices import SPDMatrices
    from geomstats.learning.frechet_mean import FrechetMean

    on_sphere = isinstance(manifold, Sphere)
    space = Hypersphere(manifold.n) if on_sphere else SPDMatrices(manifold.n)
    estimator = FrechetMean(space, method=optimizer.pop("method", "default")).set(**optimizer)

    def mean(points, weights=None):
        points = (points if on_sphere else unpack(points)).numpy()
        estimator.fit(points, weights=None if weights is None else weights.numpy())
        found = torch.from_numpy(estimator.estimate_)
        return found if on_sphere else pack(found)

    return mean


def sphere_heat_kernel(dim, cosines, time):
    """The series of p_T on S^dim, which cancels too much to be of use far out at short times."""
    alpha, degrees = (dim - 1) / 2, np.arange(80)
    weights = (degrees + alpha) / alpha * np.exp(-degrees * (degrees + dim - 1) * time / 2)
    area = 2 * math.pi ** (alpha + 1) / math.gamma(alpha + 1)
    polynomials = eval_gegenbauer(degrees, alpha, cosines.clamp(-1, 1).numpy()[..., None])
    return torch.from_numpy(np.asarray(polynomials @ weights / area))


def bessel_response(frequency, degree, time):
    """E[J_0(frequency |W_T|) P_l(X_T . x_0)] on S^2.

    On harmonics of one degree the horizontal fields are spin matrices, so by Feynman and Kac this
    is the middle entry of exp(-T/2 ((J_x - frequency)^2 + J_y^2)).
    """
    m = np.arange(-degree, degree)
    raising = np.diag(np.sqrt(degree * (degree + 1) - m * (m + 1)), -1)
    x, y = (raising + raising.T) / 2, (raising - raising.T) / 2j
    shifted = x - frequency * np.eye(len(x))
    return expm(-time / 2 * (shifted @ shifted + y @ y))[degree, degree].real
