"""Small models and fields for tests of the flow."""

from dataclasses import replace

import torch

from bids_odfglow.flow.presets import PAPER_ARCHITECTURE, Architecture
from bids_odfglow.geometry.spd import SPD

SMALL = Architecture(bridge_blocks=2, bridge_width=16, bridge_neighbour_width=8, coupling_width=8)
SMALL_PAPER = replace(
    PAPER_ARCHITECTURE,
    resize=8,
    coupling_width=4,
    bridge_width=4,
    bridge_neighbour_width=4,
    levels=2,
)


def shaken(module, spread=0.1):
    """A new flow is the identity, which would pass any test."""
    torch.manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += spread * torch.randn_like(parameter)
    return module


def random_brain(shape=(9, 12, 10), seed=0):
    """Tensors in mm^2/s on a ragged mask with an empty corner."""
    random = torch.Generator().manual_seed(seed)
    mask = torch.rand(shape, generator=random) > 0.1
    mask[: shape[0] // 2, : shape[1] // 2] = False
    return SPD().unchart(0.4 * torch.randn(int(mask.sum()), 6, generator=random)) / 1000, mask
