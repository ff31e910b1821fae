"""Pairs of fields to learn from, and the patches that are cut from them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.flow.glow import TwoStreamGlow
from bids_odfglow.flow.grids import Sites, bounding_box, pad_background, row_numbers
from bids_odfglow.flow.presets import Schedule
from bids_odfglow.geometry.symmetries import Symmetry, symmetries

_HELD_OUT_SHARE = 0.1
_SAME_SPACING = 0.1


@dataclass(frozen=True, eq=False)
class Example:
    """Source and target values, one row for each voxel of `mask`, in the order of `grid[mask]`."""

    source: Tensor
    target: Tensor
    mask: Tensor
    spacing: tuple[float, ...] | None = None
    """Voxel sizes. Only axes of equal spacing are swapped in augmentation."""
    extra: bool = False
    """Whether this is a variation of another example, and so only augmentation."""

    def to(self, device: torch.device) -> Self:
        source, target, mask = (x.to(device) for x in (self.source, self.target, self.mask))
        return replace(self, source=source, target=target, mask=mask)

    def within(self, kept: Tensor) -> Self:
        """The example on those rows alone where `kept` (voxels,) is true."""
        mask = self.mask.masked_scatter(self.mask, kept)
        return replace(self, source=self.source[kept], target=self.target[kept], mask=mask)

    @cached_property
    def rows(self) -> Tensor:
        """On the CPU, so that the next batch can be cut while a GPU works on the last."""
        return row_numbers(self.mask)[bounding_box(self.mask)].cpu()

    @cached_property
    def voxels(self) -> Tensor:
        return (self.rows >= 0).nonzero().short()

    @cached_property
    def symmetries(self) -> list[Symmetry]:
        spacing = np.array(self.spacing or [1.0] * self.mask.ndim)
        return [
            symmetry
            for symmetry in symmetries(self.mask.ndim)
            if np.allclose(spacing[list(symmetry.order)], spacing, rtol=_SAME_SPACING)
        ]


def validation_slab(mask: Tensor, number: int) -> Tensor:
    """A slab across the second axis with a tenth of the voxels. Its place varies with `number`."""
    counts = mask.transpose(0, 1).flatten(1).sum(1)
    first = (0.55, 0.35, 0.45, 0.25, 0.65)[number % 5] * counts.sum()
    after = counts.cumsum(0)
    planes = (after > first) & (after - counts < first + _HELD_OUT_SHARE * counts.sum())
    return mask & planes.view(1, -1, *[1] * (mask.ndim - 2))


@dataclass(frozen=True, eq=False)
class Batch:
    source: Tensor
    target: Tensor
    sites: Sites


def draw_batch(
    model: TwoStreamGlow,
    examples: Sequence[Example],
    schedule: Schedule,
    random: np.random.Generator,
    augment: bool = False,
) -> Batch:
    """Patches around random foreground voxels, so that little arithmetic goes to background."""
    size, device = schedule.patch_size, examples[0].source.device
    examples = [example for example in examples if augment or not example.extra]
    sources, targets, masks = [], [], []
    for choice in random.integers(len(examples), size=schedule.patches):
        example = examples[choice]
        centre = example.voxels[random.integers(len(example.voxels))].numpy()
        corner = np.clip(centre - size // 2, 0, np.maximum(np.array(example.rows.shape) - size, 0))
        window = example.rows[tuple(slice(start, start + size) for start in corner.tolist())]
        symmetry = example.symmetries[random.integers(len(example.symmetries)) if augment else 0]
        rows = pad_background(symmetry.values(window), [size] * window.ndim)
        masks.append(rows >= 0)
        kept = torch.from_numpy(rows.numpy()[masks[-1].numpy()]).to(device, non_blocking=True)
        source, target = model.turn(example.source[kept], example.target[kept], symmetry)
        sources.append(source)
        targets.append(target)
    return Batch(
        *model.present(torch.cat(sources), torch.cat(targets)), Sites(torch.stack(masks), device)
    )
