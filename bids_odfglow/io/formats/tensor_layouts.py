"""Other programs' tensor images, which differ in the order of their values and in their axes."""

from pathlib import Path

import torch
from torch import Tensor

from bids_odfglow.diffusion.gradients import Floats, bvec_axes
from bids_odfglow.errors import InputError
from bids_odfglow.geometry.matrices import congruence
from bids_odfglow.io.formats.images import read_header, read_image
from bids_odfglow.settings import TensorLayout

_OURS = "xx xy xz yy yz zz"
_ORDERS = {
    "fsl": _OURS,
    "mrtrix3": "xx yy zz xy xz yz",
    "dipy": "xx xy yy xz yz zz",
    "odfglow": _OURS,
}
_IN_BVEC_AXES = ("fsl", "dipy")


def read_tensors(path: Path, layout: TensorLayout) -> tuple[Tensor, Tensor, Floats]:
    """Packed tensors (voxels, 6) in scanner axes, the mask of those set, and its affine."""
    header = read_header(path)
    if header.volumes != 6:
        raise InputError(path, f"has {header.volumes} volumes, and a tensor image has 6")
    stored = read_image(path)
    mask = (stored.isfinite().all(-1) & stored.any(-1)).contiguous()
    tensors = stored[mask][:, [_ORDERS[layout].split().index(name) for name in _OURS.split()]]
    if layout in _IN_BVEC_AXES:
        tensors = tensors @ congruence(
            torch.from_numpy(bvec_axes(header.affine)).float(), torch.eye(6)
        )
    return tensors, mask, header.affine
