"""Gradient tables whose directions are well spread."""

from functools import cache

import numpy as np
import torch
from scipy.spatial.transform import Rotation
from torch.nn.functional import normalize

from bids_odfglow.diffusion.gradients import Floats, GradientTable
from bids_odfglow.geometry.harmonics import spiral_directions
from bids_odfglow.simulate.options import parse_protocol


def protocol_table(protocol: str, seed: int = 0) -> GradientTable:
    """The table of a name in `PROTOCOLS` or of a list such as `5x0,60x1500`.

    The seed turns each shell at random. Shells are interleaved, with a b0 first and the other
    b0s at even intervals.
    """
    random = np.random.default_rng(seed)
    tables, times = [], []
    for count, b in sorted(parse_protocol(protocol), key=lambda shell: shell[1]):
        turn = Rotation.from_quat(random.normal(size=4)).as_matrix()
        directions = random.permutation(_spread(count)) @ turn if b else np.zeros((count, 3))
        tables.append(GradientTable(np.full(count, float(b)), directions))
        times.append(np.arange(count) / count)
    return GradientTable.joined(tables)[np.argsort(np.concatenate(times), kind="stable")]


@cache
def _spread(count: int) -> Floats:
    """A spiral, relaxed by the repulsion of antipodal pairs of charges (Jones et al. 1999)."""
    points = spiral_directions(count)
    for _ in range(200):
        cosines = (points @ points.T).fill_diagonal_(0)
        push = (2 + 2 * cosines) ** -1.5 - (2 - 2 * cosines) ** -1.5
        force = push @ points
        force -= points * torch.linalg.vecdot(force, points)[:, None]
        points = normalize(points + force / count**1.5)
    return np.asarray(points.numpy())
