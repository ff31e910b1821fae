"""The M_e-flow of Brehmer and Cranmer (2020), which learns a chart instead of being given one.

An encoder maps a picture to 64 coordinates, and an invertible flow maps them back, padded with
zeros. Reconstruction trains those two. A second flow models the coordinates, given the covariances
as plain vectors.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from tqdm import trange

from bids_odfglow.flow.examples import Example, draw_batch
from bids_odfglow.flow.glow import TwoStreamGlow, gaussian_log_density
from bids_odfglow.flow.presets import Architecture, Schedule
from bids_odfglow.flow.stream import Stream
from bids_odfglow.geometry.flat import Euclidean

SIZE, LATENT = 64, 64
STREAM = Architecture(
    grid_axes=2,
    levels=4,
    blocks=2,
    coupling_width=64,
    coupling_kernel=3,
    whole_points=True,
    noise=0.01,
    bridge_blocks=3,
)
"""Eight blocks, with the resolution halved for every two."""

_COVARIANCE_GAIN = 100.0


def _encoder(inputs: int, outputs: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in (32, 64, 64, 64):
        layers += [nn.Conv2d(inputs, width, 4, 2, 1), nn.SiLU()]
        inputs = width
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(inputs * (SIZE // 16) ** 2, outputs))


class LearnedChartFlow(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.encoder, self.prior = _encoder(3, LATENT), _encoder(6, 2 * LATENT)
        self.outer = Stream(Euclidean(3), architecture).layers
        self.inner = Stream(Euclidean(LATENT), Architecture(blocks=4)).layers
        # The coordinates enter as broad cosines of the flow's latent, which an untrained flow
        # passes on as they are. So the chart starts as the smoothest pictures, not as noise.
        waves = torch.cos(torch.arange(5)[:, None] * torch.pi * (torch.arange(SIZE) + 0.5) / SIZE)
        fields = torch.einsum("ax,by,cd->abcxyd", waves, waves, torch.eye(3)).flatten(0, 2)
        self.register_buffer("embedding", fields[:LATENT] / 4)

    def decode(self, coordinates: Tensor) -> Tensor:
        return self.outer.inverse(torch.tensordot(coordinates, self.embedding, 1))[0] + 0.5

    def sample(self, covariances: Tensor, temperature: float) -> Tensor:
        mean, log_scale = self._given(covariances)
        latent = mean + temperature * log_scale.exp() * torch.randn_like(mean)
        return self.decode(self.inner.inverse(latent)[0])

    def learn(self, like: TwoStreamGlow, examples: Sequence[Example], schedule: Schedule) -> None:
        """Train on patches that are drawn as they are for the model `like`."""
        optimizer = torch.optim.AdamW(self.parameters(), schedule.learning_rate)
        decay = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, schedule.steps)
        random = np.random.default_rng(schedule.seed)
        for _ in trange(schedule.steps, desc="Learned chart", disable=None):
            batch = draw_batch(like, examples, schedule, random, augment=True)
            covariances, pictures = map(batch.sites.scatter, (batch.source, batch.target))
            coordinates = self.encoder(pictures.movedim(-1, 1) - 0.5)
            error = (self.decode(coordinates) - pictures).square().mean()
            latent, logdet = self.inner(coordinates.detach())
            mean, log_scale = self._given(covariances)
            log_density = gaussian_log_density((latent - mean) / log_scale.exp()) - log_scale.sum(
                -1
            )
            optimizer.zero_grad()
            (error - (log_density + logdet).mean() / LATENT).backward()
            optimizer.step()
            decay.step()

    def _given(self, covariances: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self.prior(_COVARIANCE_GAIN * covariances.movedim(-1, 1)).chunk(2, -1)
        return mean, 4 * (raw / 4).tanh()
