"""Whole brains of ODFs from a trained model, with how far each may be off."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from bids_odfglow.flow.grids import Sites
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.tiling import in_tiles
from bids_odfglow.flow.views import View
from bids_odfglow.geometry.odf import bounded_tensors, odf_distance

COVERAGE = 0.9

_SPREAD_DRAWS = 6


@dataclass(frozen=True, eq=False)
class Generation:
    """One row for each voxel of the mask."""

    odfs: Tensor
    """Harmonics (voxels, 45) in scanner axes, at temperature 0."""
    radius: Tensor
    """The distance in radians within which 90% of plausible ODFs lie."""
    log_likelihood: Tensor
    """Of the voxel's tensor under the tensor stream, in nats."""


@torch.no_grad()
def generate(
    model: OdfGlow,
    tensors: Tensor,
    mask: Tensor,
    affine: NDArray[np.float64],
    tile: int | None = None,
) -> Generation:
    """ODFs for tensors (voxels, 6) in mm^2/s and scanner axes, on the model's device."""
    sphere = model.target.manifold
    # All voxels share these draws, so the radius has no sampling speckle. Fixing their length
    # removes most of what is left of the sampling error.
    draws = torch.randn(_SPREAD_DRAWS, sphere.dim, generator=torch.Generator().manual_seed(0))
    draws = (draws / draws.square().mean(-1, keepdim=True).sqrt()).to(model.radius_factor)

    def predict(source: Tensor, sites: Sites) -> Tensor:
        conditional = model.given(source, sites)
        mode = conditional.mode()
        samples = (conditional.sample(draw.expand(len(source), -1)) for draw in draws)
        spread = torch.stack([sphere.distance(mode, sample) for sample in samples]).square().mean(0)
        likelihood = model.source.pick(conditional.source_log_density, sites)
        return torch.column_stack([model.odfs_of(mode), spread.sqrt(), likelihood])

    view, source = _see(model, tensors, mask, affine)
    rows = in_tiles(predict, source, view.mask, model.architecture, tile)
    spread, log_likelihood = view.scanner_values(rows[:, -2:]).unbind(-1)
    radius = (model.radius_factor * spread).clamp_max(torch.pi / 2)
    return Generation(view.scanner_odfs(rows[:, :-2]), radius, log_likelihood)


@torch.no_grad()
def sample(
    model: OdfGlow,
    tensors: Tensor,
    mask: Tensor,
    affine: NDArray[np.float64],
    temperature: float,
    random: torch.Generator,
) -> Tensor:
    """One draw (voxels, 45) from the flow. Temperature 0 gives `generate`'s ODFs."""

    def predict(values: Tensor, sites: Sites) -> Tensor:
        return model.odfs_of(model.given(values[:, :6], sites).sample(values[:, 6:]))

    view, source = _see(model, tensors, mask, affine)
    noise = torch.randn(len(source), model.target.manifold.dim, generator=random)
    values = torch.cat([source, temperature * noise.to(source)], -1)
    return view.scanner_odfs(in_tiles(predict, values, view.mask, model.architecture))


def calibrate(model: OdfGlow, held_out: Iterable[tuple[Generation, Tensor, Tensor]]) -> None:
    """Scale the radius so that it covers 90% of held-out voxels (split conformal prediction).

    Each item is the model's generation, the reference ODFs, and which rows to score.
    """
    ratios = [
        odf_distance(made.odfs[rows], reference.to(made.odfs)[rows]) / made.radius[rows]
        for made, reference, rows in held_out
    ]
    model.radius_factor *= np.quantile(torch.cat(ratios).cpu().numpy(), COVERAGE).item()


def _see(
    model: OdfGlow, tensors: Tensor, mask: Tensor, affine: NDArray[np.float64]
) -> tuple[View, Tensor]:
    view = View(mask.to(model.radius_factor.device), affine, model.architecture.resize)
    return view, bounded_tensors(view.tensors(tensors.to(model.radius_factor)))
