"""The maps that a model makes of a scan. A new one is a new row of `GENERATED_MAPS`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from torch import Tensor

from bids_odfglow.diffusion.accuracy import generalized_fa
from bids_odfglow.diffusion.peaks import as_sh2peaks
from bids_odfglow.flow.generation import Fibres, Generation
from bids_odfglow.geometry.odf import UNIFORM_COEFFICIENT
from bids_odfglow.io.derivatives.names import ODF_ENCODING, VECTOR_ENCODING


@dataclass(frozen=True)
class GeneratedMap:
    param: str
    """The `param` entity of its image."""
    values: Callable[[Generation], Tensor | None]
    """Its rows, if the model makes it."""
    fields: Mapping[str, object]
    """Of its sidecar."""


def _of_fibres(values: Callable[[Fibres], Tensor]) -> Callable[[Generation], Tensor | None]:
    return lambda made: None if made.fibres is None else values(made.fibres)


GENERATED_MAPS = {
    "odf": GeneratedMap(
        "odf",
        lambda made: made.odfs,
        {
            "Description": "A synthetic ODF, predicted and not measured. It integrates to 1.",
            "OrientationEncoding": ODF_ENCODING,
            "Temperature": 0,
        },
    ),
    "uncertainty": GeneratedMap(
        "uncertainty",
        lambda made: made.radius,
        {
            "Description": "The geodesic distance from the generated ODF within which 90% of "
            "plausible ODFs lie.",
            "Units": "rad",
        },
    ),
    "likelihood": GeneratedMap(
        "likelihood",
        lambda made: made.log_likelihood,
        {"Description": "The log density, in nats, of each tensor under the tensor stream."},
    ),
    "gfa": GeneratedMap(
        "gfa",
        lambda made: generalized_fa(made.odfs),
        {"Description": "The generalized fractional anisotropy of the generated ODF."},
    ),
    "fod": GeneratedMap(
        "fod",
        _of_fibres(lambda fibres: fibres.fods),
        {
            "Description": "A synthetic fibre ODF, predicted and not measured. It integrates to "
            "the fibre density.",
            "OrientationEncoding": ODF_ENCODING,
        },
    ),
    "density": GeneratedMap(
        "afdtotal",
        _of_fibres(lambda fibres: fibres.fods[:, 0] / UNIFORM_COEFFICIENT),
        {"Description": "Total apparent fibre density: 1 in the scan's single-fibre white matter."},
    ),
    "peaks": GeneratedMap(
        "peaks",
        _of_fibres(lambda fibres: as_sh2peaks(fibres.peaks)),
        {
            "Description": "Up to three peaks of the fibre ODF, the highest first, as vectors of "
            "their heights. An absent one is NaN.",
            "OrientationEncoding": VECTOR_ENCODING,
        },
    ),
    "peak_probability": GeneratedMap(
        "peakprobability",
        _of_fibres(lambda fibres: fibres.confidence.probability),
        {"Description": "For each peak, the probability of a true one within 20 degrees of it."},
    ),
    "peak_cone": GeneratedMap(
        "peakcone",
        _of_fibres(lambda fibres: fibres.confidence.cone_degrees),
        {
            "Description": "For each peak, the angle that holds the true one 9 times in 10.",
            "Units": "deg",
        },
    ),
}
"""By their fields in the record `Generated`."""
