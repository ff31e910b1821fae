"""Whether a participant's predicted field is nearer to their own reference than to others'."""

import numpy as np
import torch
from torch import Tensor

SIZE = 30
DRAWS = 10

_BLOCK_PAIRS = 2**24


def field_distances(predicted: Tensor, references: Tensor) -> Tensor:
    """Mean geodesic distances (n, n) between fields of unit vectors (n, voxels, size)."""
    total = torch.zeros(len(predicted), len(references), dtype=torch.float64)
    voxels = max(1, _BLOCK_PAIRS // total.numel())
    for rows, columns in zip(predicted.split(voxels, 1), references.split(voxels, 1), strict=True):
        # Double precision, since the cosine of a small angle is nearly 1.
        rows, columns = (torch.nn.functional.normalize(x.double(), dim=-1) for x in (rows, columns))
        total += torch.einsum("ivs,jvs->vij", rows, columns).clamp(-1, 1).acos().sum(0)
    return total / predicted.shape[1]


def identity_matrix(distances: Tensor, seed: int) -> tuple[Tensor, float]:
    """The mean of ten random 30 x 30 submatrices, and the share of rows least on the diagonal.

    This is figure 6c of Zhen et al. A smaller cohort is used whole.
    """
    random = np.random.default_rng(seed)
    count = len(distances)
    draws = [np.sort(random.permutation(count)[:SIZE]) for _ in range(DRAWS if count > SIZE else 1)]
    matrices = torch.stack([distances[draw][:, draw] for draw in draws])
    closest = matrices.argmin(-1) == torch.arange(matrices.shape[-1])
    return matrices.mean(0), closest.double().mean().item()
