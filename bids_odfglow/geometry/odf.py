"""ODFs as points on a sphere.

An ODF takes three forms here:

- `odf` (..., count): harmonics of the density itself, as images store them;
- `amplitudes` (..., 181): the unit vector of root probabilities on one of each antipodal pair of
  DIPY's `symmetric362`. Distances between these equal those on all 362 directions;
- `root` (..., 45): the amplitudes' harmonics to order 8, as a point on S^44 whose pole is the
  uniform ODF. It rotates as any harmonics do.
"""

import math
from functools import cache
from importlib.resources import files

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from bids_odfglow.geometry.harmonics import harmonic_count, harmonic_order, harmonics
from bids_odfglow.geometry.matrices import pack, quadratic_forms, spectral, unpack
from bids_odfglow.geometry.sphere import Sphere

ROOT_ORDER = 8
ROOT_SPHERE = Sphere(harmonic_count(ROOT_ORDER) - 1)
UNIFORM_COEFFICIENT = 1 / math.sqrt(4 * math.pi)
"""The first harmonic coefficient of any density that integrates to 1."""

DIFFUSIVITY_RANGE = (0.05, 5.0)
"""In um^2/ms. Only noise gives an eigenvalue beyond these."""

_TINY = 1e-20


@cache
def odf_directions() -> Tensor:
    """One of each antipodal pair of `symmetric362`: (181, 3), in float64."""
    # Importing dipy.data for this one array would take most of a second.
    with files("dipy").joinpath("data/files/evenly_distributed_sphere_362.npz").open("rb") as file:
        vertices = torch.from_numpy(np.load(file)["vertices"].astype(np.float64))
    antipode = (vertices @ vertices.T).argmin(1)
    return normalize(vertices[antipode > torch.arange(len(vertices))], dim=-1)


@cache
def _basis(order: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    """The matrices that take harmonics to samples, and samples to least-squares harmonics."""
    with torch.inference_mode(False):
        sampled = harmonics(odf_directions(), order).T
        return sampled.to(device, dtype), torch.linalg.pinv(sampled).to(device, dtype)


def sample(coefficients: Tensor) -> Tensor:
    """A function's values (..., 181) from its harmonics (..., count)."""
    order = harmonic_order(coefficients.shape[-1])
    return coefficients @ _basis(order, coefficients.dtype, coefficients.device)[0]


def project(values: Tensor, order: int = ROOT_ORDER) -> Tensor:
    """A function's harmonics (..., count) from its values (..., 181)."""
    return values @ _basis(order, values.dtype, values.device)[1]


def amplitudes_of_odf(odf: Tensor) -> Tensor:
    """Clip at zero, normalise and take the root. An ODF with no positive part becomes uniform."""
    return normalize(sample(odf).clamp_min_(_TINY).sqrt_(), dim=-1)


def amplitudes_of_root(root: Tensor) -> Tensor:
    """Clip negative lobes and normalise, so that any point of the sphere is a valid ODF."""
    return normalize(sample(root).clamp_min(math.sqrt(_TINY)), dim=-1)


def bounded_tensors(tensors: Tensor) -> Tensor:
    """Packed tensors from mm^2/s to um^2/ms, with their eigenvalues in the range of tissue."""
    return pack(
        spectral(lambda values: values.clamp(*DIFFUSIVITY_RANGE), unpack(1000 * tensors))[0]
    )


def analytic_amplitudes(tensors: Tensor) -> Tensor:
    """The own ODF of fitted tensors in mm^2/s, which is the baseline and the group test's control.

    Unbounded, the needles that noise makes of a few tensors would flatter any other method.
    """
    return amplitudes_of_tensor(bounded_tensors(tensors))


def amplitudes_of_tensor(tensors: Tensor) -> Tensor:
    """The ODF, proportional to (u' D^-1 u)^(-3/2), of packed tensors (..., 6)."""
    inverse = pack(spectral(_relative_inverse, unpack(tensors))[0])
    inverse_root = (inverse @ _quadratic_forms(tensors.dtype, tensors.device)).rsqrt()
    return normalize(inverse_root * inverse_root.sqrt(), dim=-1)


@cache
def _quadratic_forms(dtype: torch.dtype, device: torch.device) -> Tensor:
    """The matrix (6, 181) that takes a packed A to u' A u."""
    with torch.inference_mode(False):
        return quadratic_forms(odf_directions()).T.to(device, dtype)


def _relative_inverse(eigenvalues: Tensor) -> Tensor:
    """Largest over each, capped where single precision could turn u' D^-1 u negative."""
    largest = eigenvalues.amax(-1, keepdim=True).clamp_min(_TINY)
    return largest / torch.maximum(eigenvalues, largest * 1e-5)


def root_of_amplitudes(amplitudes: Tensor) -> Tensor:
    return normalize(project(amplitudes), dim=-1)


def odf_of_amplitudes(amplitudes: Tensor) -> Tensor:
    """Harmonics to order 8 of the density, which integrates to 1."""
    return unit_mass(project(amplitudes.square()))


def root_of_odf(odf: Tensor) -> Tensor:
    return root_of_amplitudes(amplitudes_of_odf(odf))


def odf_of_root(root: Tensor) -> Tensor:
    return odf_of_amplitudes(amplitudes_of_root(root))


def unit_mass(odf: Tensor) -> Tensor:
    """Scale each ODF to integrate to 1. One with no positive mass becomes uniform."""
    mass = odf[..., :1] / UNIFORM_COEFFICIENT
    scaled = torch.where(mass > _TINY, odf / mass, 0.0)
    scaled[..., 0] = UNIFORM_COEFFICIENT
    return scaled


def amplitude_distance(first: Tensor, second: Tensor) -> Tensor:
    """The geodesic distance, in radians, between root ODFs on the 362 directions."""
    return ROOT_SPHERE.distance(first, second)


def odf_distance(first: Tensor, second: Tensor) -> Tensor:
    return amplitude_distance(amplitudes_of_odf(first), amplitudes_of_odf(second))
