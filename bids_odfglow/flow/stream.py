"""One stream: a GLOW from a manifold-valued field to a latent field."""

import torch
from torch import Tensor, nn

from bids_odfglow.flow.grids import Sites
from bids_odfglow.flow.layers import (
    ActNorm,
    Addition,
    AffineCoupling,
    Chain,
    Flowed,
    Layer,
    Rotation,
    Shift,
    Split,
    Squeeze,
    Turning,
)
from bids_odfglow.flow.presets import Architecture
from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.geometry.sphere import Sphere


class Stream(nn.Module):
    """A chart, then GLOW's layers.

    Points are the foreground's rows (sites, size). A voxelwise stream's latent is rows too. Any
    other's is the whole grid (batch, *grid, dim), whose background starts at the chart's origin.
    """

    def __init__(self, manifold: Manifold, architecture: Architecture) -> None:
        super().__init__()
        self.manifold, self.architecture = manifold, architecture
        self.point = manifold.dim if architecture.whole_points else 1
        turns = architecture.whole_points and isinstance(manifold, Sphere | SPD)
        self.shift: Shift = Turning(self.point) if turns else Addition()
        self.layers = (
            self._levels(manifold.dim, architecture.levels)
            if architecture.levels
            else Chain(self._blocks(manifold.dim))
        )

    def encode(
        self,
        points: Tensor,
        sites: Sites,
        anchor: Tensor | None = None,
        noise: torch.Generator | None = None,
    ) -> Flowed:
        """The latent of the departure from an anchor in the chart, and its log-determinant."""
        coordinates, chart_logdet = self.manifold.chart(points)
        x = self.lay_out(coordinates if anchor is None else coordinates - anchor, sites)
        if noise is not None:
            x = x + torch.empty_like(x).normal_(0, self.architecture.noise, generator=noise)
        latent, logdet = self.layers(x)
        return latent, logdet + self.lay_out(chart_logdet[:, None], sites)[..., 0]

    def decode(self, latent: Tensor, sites: Sites, anchor: Tensor | None = None) -> Tensor:
        """The inverse of `encode`. Every latent gives points on the manifold."""
        coordinates = self.pick(self.layers.inverse(latent)[0], sites)
        return self.manifold.unchart(coordinates if anchor is None else coordinates + anchor)

    def lay_out(self, rows: Tensor, sites: Sites) -> Tensor:
        return rows if self.architecture.voxelwise else sites.scatter(rows)

    def pick(self, laid_out: Tensor, sites: Sites) -> Tensor:
        return laid_out if self.architecture.voxelwise else sites.gather(laid_out)

    def _levels(self, channels: int, levels: int) -> Layer:
        channels <<= self.architecture.grid_axes
        deeper = [Split(self._levels(channels // 2, levels - 1))] if levels > 1 else []
        return Squeeze(Chain([*self._blocks(channels), *deeper]))

    def _blocks(self, channels: int) -> list[Layer]:
        layers: list[Layer] = []
        for block in range(self.architecture.blocks):
            layers.append(ActNorm(channels, self.shift))
            # A lone point has nothing to be mixed or coupled with.
            if channels > self.point:
                swap = block % 2 == 1
                layers.append(Rotation(channels, self.point))
                layers.append(
                    AffineCoupling(channels, self.point, self.shift, self.architecture, swap)
                )
        return layers
