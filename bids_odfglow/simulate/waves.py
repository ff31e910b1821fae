"""Smooth random fields that can be read at any point."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.gradients import Floats

WAVES = 32


@dataclass(frozen=True, eq=False)
class Waves:
    """f(p) = sum_j a_j cos(k_j . p + phase_j), with one column of amplitudes a channel.

    Standard normal amplitudes give each channel unit variance.
    """

    vectors: Floats
    phases: Floats
    amplitudes: Floats

    @classmethod
    def drawn(cls, random: np.random.Generator, wavelength: float, channels: int) -> Self:
        """Waves in all directions, with lengths near `wavelength` mm."""
        lengths = wavelength * random.lognormal(0, 0.25, (WAVES, 1))
        return cls(
            2 * np.pi * unit_vectors(random, WAVES) / lengths,
            random.uniform(0, 2 * np.pi, WAVES),
            random.normal(size=(WAVES, channels)),
        )

    def values(self, points: Tensor) -> Tensor:
        """The field (points, channels) at points (points, 3)."""
        return self._angles(points).cos_() @ like(points, self.amplitudes * np.sqrt(2 / WAVES))

    def gradients(self, points: Tensor) -> Tensor:
        """Its derivatives (points, channels, 3)."""
        slopes = -np.sqrt(2 / WAVES) * self.amplitudes[:, :, None] * self.vectors[:, None]
        flat = self._angles(points).sin_() @ like(points, slopes).flatten(1)
        return flat.view(len(points), *slopes.shape[1:])

    def _angles(self, points: Tensor) -> Tensor:
        return torch.addmm(like(points, self.phases), points, like(points, self.vectors).T)


def unit_vectors(random: np.random.Generator, count: int) -> Floats:
    vectors = random.normal(size=(count, 3))
    return np.asarray(vectors / np.linalg.norm(vectors, axis=1, keepdims=True))


def like(tensor: Tensor, values: object) -> Tensor:
    """The values, in this tensor's precision and on its device."""
    return torch.as_tensor(np.asarray(values), dtype=tensor.dtype, device=tensor.device)
