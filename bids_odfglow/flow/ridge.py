"""The baseline that a sceptic asks for: ridge regression on a voxel's neighbours."""

from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from bids_odfglow.flow.grids import row_numbers
from bids_odfglow.flow.views import View
from bids_odfglow.geometry import odf
from bids_odfglow.geometry.harmonics import harmonic_count, rotate_harmonics
from bids_odfglow.geometry.symmetries import Symmetry, symmetries

_SHARED = harmonic_count(4) - 1
_PENALTY = 2e-4
_LEAST_ERROR = 0.1
_BLOCK = 2**13

Field = tuple[Tensor, Tensor, NDArray[np.float64]]
"""Tensors (voxels, 6) in mm^2/s and scanner axes, their mask, and its affine."""


def fit_ridge(scans: Iterable[tuple[Field, Tensor]]) -> Tensor:
    """Weights from 27 tensors' own ODFs to the reference's departure from the middle one.

    As in the flow's training, half of the weight goes to the scans under the grid's symmetries.
    """
    gram, moment, count = torch.zeros(()), torch.zeros(()), 0
    for (tensors, mask, affine), references in scans:
        view = View(mask, affine, None)
        blocks = zip(_blocks(tensors, view), view.odfs(references).split(_BLOCK), strict=True)
        for (features, anchor), reference in blocks:
            departure = odf.ROOT_SPHERE.chart(odf.root_of_odf(reference))[0] - anchor
            # Weighted so, squared errors come near the distance that is scored.
            weighted = features.T / departure.norm(dim=-1).clamp_min(_LEAST_ERROR)
            gram = gram + (weighted @ features).double()
            moment = moment + (weighted @ departure).double()
            count += len(features)
    turns = [_turns(symmetry) for symmetry in symmetries(3)]
    gram = gram + torch.stack([inputs.T @ gram @ inputs for inputs, _ in turns]).mean(0)
    moment = moment + torch.stack([inputs.T @ moment @ outputs for inputs, outputs in turns]).mean(
        0
    )
    weights: Tensor = torch.linalg.solve(gram + _PENALTY * count * torch.eye(len(gram)), moment)
    return weights.float().contiguous()


def apply_ridge(weights: Tensor, field: Field) -> Tensor:
    """ODFs (voxels, 45) in scanner axes."""
    tensors, mask, affine = field
    view = View(mask, affine, None)
    odfs = [
        odf.odf_of_root(odf.ROOT_SPHERE.unchart(anchor + features @ weights))
        for features, anchor in _blocks(tensors, view)
    ]
    return view.scanner_odfs(torch.cat(odfs))


def _turns(symmetry: Symmetry) -> tuple[Tensor, Tensor]:
    """What a symmetry does to a row of features, and to a row of coordinates."""
    identity = torch.eye(odf.ROOT_SPHERE.size, dtype=torch.float64)
    turn = rotate_harmonics(identity, symmetry.matrix)[1:, 1:]
    moves = torch.eye(27).double()[:, symmetry.values(torch.arange(27).view(3, 3, 3)).flatten()]
    shared = torch.kron(moves.contiguous(), turn[:_SHARED, :_SHARED].contiguous())
    return torch.block_diag(shared, turn[_SHARED:, _SHARED:], identity[:1, :1]), turn


def _blocks(tensors: Tensor, view: View) -> Iterator[tuple[Tensor, Tensor]]:
    """Features and anchors. A neighbour outside the mask is replaced by the voxel itself."""
    blocks = odf.bounded_tensors(view.tensors(tensors)).split(_BLOCK)
    roots = torch.cat([odf.root_of_amplitudes(odf.amplitudes_of_tensor(x)) for x in blocks])
    anchors = odf.ROOT_SPHERE.chart(roots)[0]
    rows = pad(row_numbers(view.mask), [1] * 6, value=-1)
    offsets = torch.tensor(list(product(range(3), repeat=3)))
    for voxels, anchor in zip(
        view.mask.nonzero().split(_BLOCK), anchors.split(_BLOCK), strict=True
    ):
        around = rows[(voxels[:, None] + offsets).unbind(-1)]
        around = around.where(around >= 0, around[:, 13:14])
        shared = anchors[:, :_SHARED][around].flatten(1)
        yield pad(torch.cat([shared, anchor[:, _SHARED:]], -1), (0, 1), value=1.0), anchor
