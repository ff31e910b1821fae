"""From a preprocessed scan to its tensors and its reference ODF."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion import odf
from bids_odfglow.diffusion.gradients import GradientTable, Indices
from bids_odfglow.diffusion.short_scan import (
    Draw,
    describe_protocol,
    remaining_volumes,
)
from bids_odfglow.diffusion.tensor import fit_tensors, fractional_anisotropy
from bids_odfglow.errors import DataError, blaming
from bids_odfglow.geometry.harmonics import harmonic_count
from bids_odfglow.io.derivatives.names import ODF_ENCODING, TENSOR_ENCODING, MapWriter
from bids_odfglow.io.formats.gradients import preprocessed_table
from bids_odfglow.io.formats.images import read_header, read_mask, read_voxels
from bids_odfglow.records.scans import Fits, Image, Preprocessed
from bids_odfglow.settings import ReferenceVolumes

_TENSOR_MODEL = {"Description": "Diffusion tensor", "Parameters": {"FitMethod": "wls"}}
_REFERENCE_MODELS = {
    "shore": {
        "Description": "3D-SHORE, as in DIPY",
        "Parameters": {
            "RadialOrder": odf.ORDER,
            "Zeta": odf.SHORE_ZETA,
            "LambdaN": odf.SHORE_LAMBDA,
            "LambdaL": odf.SHORE_LAMBDA,
        },
    },
    "csa": {
        "Description": "Constant-solid-angle q-ball, as in DIPY",
        "Parameters": {"SphericalHarmonicOrder": odf.ORDER, "Smoothing": odf.CSA_SMOOTHING},
    },
}


@dataclass(frozen=True, eq=False)
class Pair:
    """A long scan's short tensors (voxels, 6) and reference ODFs (voxels, 28)."""

    tensors: Tensor
    reference: Tensor
    reference_volumes: Indices


def reference_of(table: GradientTable, short: Indices, choice: ReferenceVolumes) -> Indices:
    """The volumes that the reference is fitted to."""
    rest = remaining_volumes(table, short) if choice == "rest" else np.arange(len(table))
    if (left := table[rest].direction_count()) < (needed := harmonic_count(odf.ORDER)):
        raise DataError(
            f"the short scan leaves {left} directions, and the reference ODF needs {needed}; "
            "lower --dti-directions"
        )
    return rest


def fit_pair(
    signal: Tensor, table: GradientTable, short: Indices, reference_volumes: ReferenceVolumes
) -> Pair:
    """Fit the short scan, and the reference to what it left out or to everything."""
    rest = reference_of(table, short, reference_volumes)
    return Pair(
        fit_tensors(signal.T[short].T, table[short]),
        odf.fit_reference(signal.T[rest].T, table[rest]),
        rest,
    )


def fit_scan(
    scan: Preprocessed,
    draw: Draw | None,
    reference_volumes: ReferenceVolumes,
    out: Path,
    device: torch.device,
) -> Fits:
    """`draw` is the short scan within a long one, and None for a scan that is short."""
    mask, table = read_mask(scan.mask), preprocessed_table(scan)
    signal = read_voxels(scan.dwi, mask).to(device)
    short = np.arange(len(table)) if draw is None else draw.within(table)
    with blaming(scan.dwi):
        tensors = fit_tensors(signal, table)
        pair = fit_pair(signal, table, short, reference_volumes) if draw else None

    writer = MapWriter(out, scan.name, mask, read_header(scan.dwi).affine, (scan.dwi, scan.mask))
    whole = _write_tensors(writer, "", tensors, np.arange(len(table)))
    protocol = describe_protocol(table[short])
    if pair is None:
        return Fits(scan, *whole, *whole, None, protocol, tuple(short.tolist()))
    model = odf.reference_model(table[pair.reference_volumes])
    reference = writer.write(
        f"model-{model}_param-odf",
        pair.reference,
        Description="The reference ODF, fitted to measurements. It integrates to 1.",
        Model=_REFERENCE_MODELS[model],
        OrientationEncoding=ODF_ENCODING,
        Volumes=pair.reference_volumes.tolist(),
    )
    short_maps = _write_tensors(writer, "_desc-short", pair.tensors, short)
    return Fits(scan, *whole, *short_maps, reference, protocol, tuple(short.tolist()))


def _write_tensors(
    writer: MapWriter, desc: str, tensors: Tensor, volumes: Indices
) -> tuple[Image, Image]:
    common = {"Model": _TENSOR_MODEL, "Volumes": volumes.tolist()}
    return writer.write(
        f"model-tensor_param-diffusivity{desc}",
        tensors,
        Description="Tensor coefficients in the order xx, xy, xz, yy, yz, zz.",
        Units="mm^2/s",
        OrientationEncoding=TENSOR_ENCODING,
        **common,
    ), writer.write(
        f"model-tensor_param-fa{desc}",
        fractional_anisotropy(tensors),
        Description="Fractional anisotropy.",
        **common,
    )
