"""Two streams and the bridge between their latents (Zhen et al., figure 3)."""

import math
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor, nn

from bids_odfglow.flow.grids import Sites, squeeze, unsqueeze
from bids_odfglow.flow.layers import ActNorm
from bids_odfglow.flow.networks import Bridge, Context
from bids_odfglow.flow.presets import RESIDUALS, SCALARS, Architecture
from bids_odfglow.flow.stream import Stream
from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.geometry.symmetries import Symmetry

_LOG_SCALE_LIMIT = 5.0


def gaussian_log_density(standardized: Tensor) -> Tensor:
    """Of the unit Gaussian, summed over the last axis (equation 20)."""
    return -(standardized.square().sum(-1) + standardized.shape[-1] * math.log(2 * math.pi)) / 2


@dataclass(frozen=True, eq=False)
class Conditional:
    """The distribution of the target field, given one source field."""

    stream: Stream
    sites: Sites
    anchor: Tensor | None
    mean: Tensor
    log_scale: Tensor
    source_log_density: Tensor
    """Of the source under its own stream, in nats for each site of the latent."""

    def on_rows(self, rows: Tensor) -> Self:
        """The same at some of its sites, for streams that treat each site alone."""
        return replace(
            self,
            anchor=None if self.anchor is None else self.anchor[rows],
            mean=self.mean[rows],
            log_scale=self.log_scale[rows],
            source_log_density=self.source_log_density[rows],
        )

    def mode(self) -> Tensor:
        """The points (sites, size) at temperature 0."""
        return self.stream.decode(self.mean, self.sites, self.anchor)

    def sample(self, noise: Tensor) -> Tensor:
        """The points that Gaussian noise (sites, dim) selects. Its spread is the temperature."""
        latent = self.mean + self.log_scale.exp() * self.stream.lay_out(noise, self.sites)
        return self.stream.decode(latent, self.sites, self.anchor)

    def log_density(self, target: Tensor, noise: torch.Generator | None = None) -> Tensor:
        """With respect to the manifold's volume, in nats for each site of the latent."""
        latent, logdet = self.stream.encode(target, self.sites, self.anchor, noise)
        standardized = (latent - self.mean) * (-self.log_scale).exp()
        return gaussian_log_density(standardized) - self.log_scale.sum(-1) + logdet


class TwoStreamGlow(nn.Module):
    """A conditional flow from fields on one manifold to fields on another."""

    def __init__(
        self, source: Manifold, target: Manifold, architecture: Architecture, hints: int = 0
    ) -> None:
        """`hints` is the number of values with which `anchor` describes its guess."""
        super().__init__()
        self.architecture = architecture
        self.source, self.target = Stream(source, architecture), Stream(target, architecture)
        cell = architecture.bridge_stride**architecture.grid_axes
        features = source.dim + hints + (RESIDUALS + SCALARS if architecture.signal else 0)
        self.bridge = Bridge(cell * features, cell * 2 * target.dim, architecture)

    def anchor(self, source: Tensor, context: Context | None) -> tuple[Tensor, Tensor] | None:
        """A first guess in the target's chart, and hints of it for the bridge.

        An anchored model learns the departure from its guess.
        """
        return None

    def present(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The points that an example's stored values stand for."""
        return source, target

    def turn(self, source: Tensor, target: Tensor, symmetry: Symmetry) -> tuple[Tensor, Tensor]:
        """An example's values after its grid has been turned or mirrored."""
        return source, target

    def turn_context(self, context: Context, symmetry: Symmetry) -> Context:
        return context

    def error(self, predicted: Tensor, target: Tensor) -> Tensor:
        """What training holds against the points at temperature 0, one value a site."""
        return self.target.manifold.distance(predicted, target)

    def given(
        self,
        source: Tensor,
        sites: Sites,
        context: Context | None = None,
        noise: torch.Generator | None = None,
    ) -> Conditional:
        """Condition on source points (sites, size) and, in a model with `signal`, a context."""
        latent, logdet = self.source.encode(source, sites, noise=noise)
        anchor, hints = self.anchor(source, context) or (None, None)
        features = [latent]
        if hints is not None:
            features.append(self.target.lay_out(hints, sites))
        if context is not None:
            features.append(context.values)
        mean, raw_scale = self._cross(torch.cat(features, -1), sites, context).chunk(2, -1)
        log_scale = _LOG_SCALE_LIMIT * (raw_scale / _LOG_SCALE_LIMIT).tanh()
        source_log_density = gaussian_log_density(latent) + logdet
        return Conditional(self.target, sites, anchor, mean, log_scale, source_log_density)

    @torch.no_grad()
    def standardize(
        self,
        source: Tensor,
        target: Tensor,
        sites: Sites,
        context: Context | None,
        noise: torch.Generator,
    ) -> None:
        """Set every actnorm from one batch, as GLOW does before training."""
        hooks = [
            layer.register_forward_pre_hook(lambda layer, inputs: layer.standardize(*inputs))
            for layer in self.modules()
            if isinstance(layer, ActNorm)
        ]
        self.given(source, sites, context, noise).log_density(target, noise)
        for hook in hooks:
            hook.remove()

    def _cross(self, features: Tensor, sites: Sites, context: Context | None) -> Tensor:
        if self.architecture.voxelwise:
            rows: Tensor = self.bridge(features, sites, context)
            return rows
        coarse = squeeze(features, self.architecture.bridge_stride)
        cells = Sites(coarse.new_ones(coarse.shape[:-1], dtype=torch.bool))
        crossed = cells.scatter(self.bridge(cells.gather(coarse), cells))
        return unsqueeze(crossed, self.architecture.bridge_stride)
