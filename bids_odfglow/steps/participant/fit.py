"""From a preprocessed scan to its tensors and its reference ODFs."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion import odf
from bids_odfglow.diffusion.gradients import Indices
from bids_odfglow.diffusion.pairs import fit_pair
from bids_odfglow.diffusion.short_scan import (
    Draw,
    describe_protocol,
)
from bids_odfglow.diffusion.tensor import fit_tensors, fractional_anisotropy
from bids_odfglow.errors import blaming
from bids_odfglow.io.derivatives.names import ODF_ENCODING, TENSOR_ENCODING, MapWriter
from bids_odfglow.io.formats.gradients import preprocessed_table
from bids_odfglow.io.formats.images import read_header, read_mask, read_voxels
from bids_odfglow.records.scans import Fits, Image, Preprocessed
from bids_odfglow.settings import ReferenceVolumes

_TENSOR_MODEL = {"Description": "Diffusion tensor", "Parameters": {"FitMethod": "wls"}}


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
    reference = _write_odfs(writer, model, pair.reference, pair.reference_volumes)
    short_maps = _write_tensors(writer, "_desc-short", pair.tensors, short)
    rest = pair.reference_volumes
    with blaming(scan.dwi):
        fods = odf.ODF_MODELS["csd"].fit(signal.T[rest].T, table[rest])
    volumes = tuple(short.tolist()), tuple(rest.tolist())
    reference_fod = _write_odfs(writer, "csd", fods, rest)
    return Fits(scan, *whole, *short_maps, reference, protocol, *volumes, reference_fod)


def _write_odfs(writer: MapWriter, name: str, odfs: Tensor, volumes: Indices) -> Image:
    model = odf.ODF_MODELS[name]
    return writer.write(
        f"model-{name}_param-{model.param}",
        odfs,
        Description=model.meaning,
        Model={"Description": model.description, "Parameters": model.parameters},
        OrientationEncoding=ODF_ENCODING,
        Volumes=volumes.tolist(),
    )


def _write_tensors(
    writer: MapWriter, desc: str, tensors: Tensor, volumes: Indices
) -> tuple[Image, Image]:
    common = {"Model": _TENSOR_MODEL, "Volumes": volumes.tolist()}
    tensor = writer.write(
        f"model-tensor_param-diffusivity{desc}",
        tensors,
        Description="Tensor coefficients in the order xx, xy, xz, yy, yz, zz.",
        Units="mm^2/s",
        OrientationEncoding=TENSOR_ENCODING,
        **common,
    )
    fa = fractional_anisotropy(tensors)
    name = f"model-tensor_param-fa{desc}"
    return tensor, writer.write(name, fa, Description="Fractional anisotropy.", **common)
