"""The ordinary networks inside the flow. All keep channels on the last axis."""

from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad, silu

from bids_odfglow.flow.grids import Sites
from bids_odfglow.flow.presets import RESIDUALS, Architecture
from bids_odfglow.geometry.angular import DirectionalConvolution, StochasticConvolution
from bids_odfglow.geometry.odf import project, sample

Weighted = TypeVar("Weighted", bound=nn.Module)


@dataclass(frozen=True, eq=False)
class Context:
    """The measurements behind the source points, as `flow.inputs` summarizes them."""

    values: Tensor
    """(sites, 43): the residuals' harmonics, then scalars."""
    gram: Tensor
    """(batch, 28, 28), one for each grid."""

    @property
    def residuals(self) -> Tensor:
        return self.values[:, :RESIDUALS]

    @property
    def scalars(self) -> Tensor:
        return self.values[:, RESIDUALS:]

    def on_rows(self, rows: Tensor) -> "Context":
        return Context(self.values[rows], self.gram)

    def without_signal(self) -> "Context":
        """What is known of a scan that is given as tensors: which ODF is wanted of it."""
        kept = self.values[:, -2:]
        return Context(pad(kept, (self.values.shape[1] - 2, 0)), torch.zeros_like(self.gram))


def zeroed(module: Weighted) -> Weighted:
    """Start a module at zero, so that whatever it feeds starts as the identity."""
    for parameter in module.parameters():
        nn.init.zeros_(parameter)
    return module


class Convolution(nn.Module):
    """A 3 x 3 (x 3) convolution of (batch, *grid, ..., channels), shared over the middle axes."""

    def __init__(self, inputs: int, outputs: int, grid_axes: int) -> None:
        super().__init__()
        self.grid_axes = grid_axes
        self.kernel = (nn.Conv3d if grid_axes == 3 else nn.Conv2d)(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim > self.grid_axes + 2:
            slices = self.forward(x.movedim(-2, 1).flatten(0, 1))
            return torch.unflatten(slices, 0, (len(x), -1)).movedim(1, -2)
        y: Tensor = self.kernel(x.movedim(-1, 1))
        return y.movedim(1, -1)


def coupling_network(inputs: int, outputs: int, architecture: Architecture) -> nn.Module:
    """NN of equation 12."""
    width = architecture.coupling_width
    first = (
        nn.Linear(inputs, width)
        if architecture.coupling_kernel == 1
        else Convolution(inputs, width, architecture.grid_axes)
    )
    return nn.Sequential(first, nn.SiLU(), zeroed(nn.Linear(width, outputs)))


class ResidualBlock(nn.Module):
    """Adds a gated product of a voxel's own features and a summary of its neighbours'.

    Only the convolution sees the grid. All else works on the foreground's rows. With `signal`, a
    block also guesses the signal's departure from the tensor, and is told what that guess leaves
    unexplained along the measured directions: a step of gradient descent on the misfit.
    """

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width, narrow = architecture.bridge_width, architecture.bridge_neighbour_width
        misfit = RESIDUALS if architecture.signal else 0
        self.message = nn.Linear(width, narrow)
        self.neighbours = Convolution(narrow, narrow, architecture.grid_axes)
        self.gate = nn.Linear(width + narrow + misfit, 2 * width)
        self.update = zeroed(nn.Linear(width, width))
        if misfit:
            self.guess = zeroed(nn.Linear(width, misfit))

    def forward(self, rows: Tensor, sites: Sites, context: Context | None) -> Tensor:
        seen = [rows, sites.gather(self.neighbours(sites.scatter(self.message(rows))))]
        if context is not None:
            explained = sites.multiply(self.guess(rows), context.gram)
            seen.append(context.residuals.to(rows) - explained)
        gate, value = self.gate(torch.cat(seen, -1)).chunk(2, -1)
        update: Tensor = self.update(gate.tanh() * value)
        return rows + update


class AngularBlock(nn.Module):
    """Adds to an ODF's 44 coordinates two convolutions over its directions, with a SiLU between."""

    def __init__(self, kind: str, channels: int = 4) -> None:
        super().__init__()
        layer = DirectionalConvolution if kind == "directional" else StochasticConvolution
        # Their densities are computed, so they need a real device even while a file is loading.
        with torch.device("cpu"):
            self.spread, self.collect = layer(1, channels), zeroed(layer(channels, 1))

    def forward(self, coordinates: Tensor) -> Tensor:
        hidden = project(silu(sample(self.spread(pad(coordinates, (1, 0))[..., None, :]))))
        update: Tensor = self.collect(hidden)[..., 0, 1:]
        return coordinates + update


class Bridge(nn.Module):
    """F_M and F_S: the residual network from the first latent to the second's mean and scale."""

    def __init__(self, inputs: int, outputs: int, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.bridge_width
        self.embed = nn.Linear(inputs, width)
        self.blocks = nn.ModuleList(
            ResidualBlock(architecture) for _ in range(architecture.bridge_blocks)
        )
        self.head = zeroed(nn.Linear(width, outputs))
        self.shortcut = zeroed(nn.Linear(inputs, outputs, bias=False))

    def forward(self, features: Tensor, sites: Sites, context: Context | None = None) -> Tensor:
        mixed = features.is_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        # Only here: the streams must invert, and the manifolds' small distances need all digits.
        with torch.autocast(features.device.type, torch.bfloat16, enabled=mixed):
            rows = self.embed(features)
            for block in self.blocks:
                rows = block(rows, sites, context)
            learned: Tensor = self.head(rows)
        direct: Tensor = self.shortcut(features)
        return direct + learned
