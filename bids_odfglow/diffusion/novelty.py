"""How unlike a model's training data a scan's tensors are, and in what way."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from bids_odfglow.diffusion.coherence import GradientCheck
from bids_odfglow.diffusion.tensor import mean_diffusivity

# How far beyond the training scans a trait may lie before the score passes 1. Healthy adults on one
# protocol differ in diffusivity by about 5%, and 500 s/mm^2 more lowers it by about 12%.
_DIFFUSIVITY_RATIO = 1.1
_ROUGHNESS_RATIO = 1.5
_LIKELIHOOD_NATS = 2.0


@dataclass(frozen=True)
class Traits:
    """Medians over a scan's mask."""

    diffusivity: float
    """In mm^2/s. It falls as the b-value rises."""
    roughness: float
    """The relative difference between adjacent tensors, which grows with noise and voxel size."""
    log_likelihood: float
    """Under the model's tensor stream, in nats a voxel."""

    @classmethod
    def of(cls, tensors: Tensor, mask: Tensor, log_likelihood: Tensor) -> Self:
        diffusivity = mean_diffusivity(tensors)
        field = tensors.new_full((*mask.shape, 6), torch.nan)
        field[mask.to(field.device)] = tensors / diffusivity[:, None]
        steps = torch.cat([field.diff(dim=axis).norm(dim=-1).flatten() for axis in range(3)])
        medians = (diffusivity.median(), steps.nanmedian().nan_to_num(), log_likelihood.median())
        return cls(*(median.item() for median in medians))


@dataclass(frozen=True)
class Novelty:
    """A score, where above 1 means unlike the training data, and a sentence for each cause."""

    score: float
    causes: tuple[str, ...]


def novelty(traits: Traits, verdict: GradientCheck, seen: Sequence[Traits]) -> Novelty:
    """Compare a scan's traits with the training scans'. The verdict is in scanner axes."""
    diffusivity = _beyond(traits.diffusivity, [each.diffusivity for each in seen])
    roughness = _beyond(traits.roughness, [each.roughness for each in seen])
    shortfall = min(each.log_likelihood for each in seen) - traits.log_likelihood
    findings = {
        f"its diffusivity is {diffusivity:.3g} times the nearest training scan's "
        "(another b-value, tissue or unit?)": abs(math.log(diffusivity, _DIFFUSIVITY_RATIO)),
        f"adjacent tensors differ {roughness:.2g} times as much as in the nearest training scan "
        "(other noise, voxels or smoothing?)": abs(math.log(roughness, _ROUGHNESS_RATIO)),
        f"its tensors are {shortfall:.1f} nats less likely than any training scan's": (
            shortfall / _LIKELIHOOD_NATS
        ),
        f"its fibres would be more coherent if you {verdict.remedy} in scanner axes "
        "(a flipped axis?)": verdict.score,
    }
    causes = tuple(cause for cause, score in findings.items() if score > 1)
    return Novelty(max(findings.values()), causes)


def _beyond(value: float, seen: Sequence[float]) -> float:
    """The ratio to the nearest point of the range seen."""
    return max(value, 1e-30) / max(min(max(value, min(seen)), max(seen)), 1e-30)
