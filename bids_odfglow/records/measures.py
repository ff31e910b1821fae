"""What the group level can test. A new measure is a new row of `MEASURES`."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from bids_odfglow.diffusion.registration.resampling import Resampler
from bids_odfglow.diffusion.tensor import fractional_anisotropy
from bids_odfglow.geometry.flat import Euclidean
from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.geometry.odf import (
    ROOT_SPHERE,
    analytic_amplitudes,
    root_of_amplitudes,
    root_of_odf,
)
from bids_odfglow.records.scans import Fits, Generated, Image


@dataclass(frozen=True)
class Kind:
    """How values go through a warp, and the manifold on which they arrive."""

    resample: Callable[[Resampler, Tensor], Tensor]
    manifold: Manifold


ODF = Kind(Resampler.roots, ROOT_SPHERE)
TENSOR = Kind(Resampler.tensors, Euclidean(6))
SCALAR = Kind(Resampler.scalars, Euclidean(1))


@dataclass(frozen=True)
class Measure:
    """A field that is made in each scan's own space, and tested on the template."""

    description: str
    kind: Kind
    source: Callable[[Fits, Generated | None], Image | None]
    """The image that it is made from, if the scan has one."""
    convert: Callable[[Tensor], Tensor] = lambda values: values
    """From rows (voxels, volumes) of that image to the rows that its kind resamples."""


def _short_tensor(fits: Fits, _: Generated | None) -> Image:
    return fits.short_tensor


MEASURES = {
    "reference": Measure("the reference ODF", ODF, lambda fits, _: fits.reference, root_of_odf),
    "generated": Measure(
        "the generated ODF", ODF, lambda _, made: made.odf if made else None, root_of_odf
    ),
    "analytic": Measure(
        "the tensor's own ODF",
        ODF,
        _short_tensor,
        lambda tensors: root_of_amplitudes(analytic_amplitudes(tensors)),
    ),
    "tensor": Measure("the tensor", TENSOR, _short_tensor),
    "fa": Measure("FA", SCALAR, _short_tensor, lambda x: fractional_anisotropy(x)[:, None]),
}
"""By their names in files, in the order of tables and pages."""
