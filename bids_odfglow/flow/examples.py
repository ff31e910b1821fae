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
from bids_odfglow.flow.networks import Context
from bids_odfglow.flow.presets import Schedule
from bids_odfglow.geometry.symmetries import Symmetry, symmetries

_HELD_OUT_SHARE = 0.1
_SAME_SPACING = 0.1
_WITHOUT_SIGNAL = 0.1
"""The share of augmented patches that keep a model able to work from tensors alone."""


@dataclass(frozen=True, eq=False)
class Example:
    """Source and target values, one row for each voxel of `mask`, in the order of `grid[mask]`."""

    source: Tensor
    target: Tensor
    mask: Tensor
    spacing: tuple[float, ...] | None = None
    """Voxel sizes. Only axes of equal spacing are swapped in augmentation."""
    context: Context | None = None

    def to(self, device: torch.device) -> Self:
        source, target, mask = (x.to(device) for x in (self.source, self.target, self.mask))
        context = self.context and Context(*(x.to(device) for x in vars(self.context).values()))
        return replace(self, source=source, target=target, mask=mask, context=context)

    def within(self, kept: Tensor) -> Self:
        """The example on those rows alone where `kept` (voxels,) is true."""
        return replace(self.on_rows(kept), mask=self.mask.masked_scatter(self.mask, kept))

    def on_rows(self, rows: Tensor) -> Self:
        context = self.context and self.context.on_rows(rows)
        return replace(self, source=self.source[rows], target=self.target[rows], context=context)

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
    context: Context | None


def draw_batch(
    model: TwoStreamGlow,
    examples: Sequence[Example],
    schedule: Schedule,
    random: np.random.Generator,
    augment: bool = False,
) -> Batch:
    """Patches around random foreground voxels, so that little arithmetic goes to background."""
    size, device = schedule.patch_size, examples[0].source.device
    chosen = [examples[choice] for choice in random.integers(len(examples), size=schedule.patches)]
    turns = [x.symmetries[random.integers(len(x.symmetries)) if augment else 0] for x in chosen]
    windows = [
        pad_background(symmetry.values(_window(example, size, random)), [size] * example.mask.ndim)
        for example, symmetry in zip(chosen, turns, strict=True)
    ]
    numbers = torch.stack(windows)
    mask = numbers >= 0
    rows = numbers[mask].to(device).split(mask.flatten(1).sum(1).tolist())
    pairs, contexts = [], []
    for example, symmetry, own in zip(chosen, turns, rows, strict=True):
        patch = example.on_rows(own)
        pairs.append(model.turn(patch.source, patch.target, symmetry))
        if patch.context:
            context = model.turn_context(patch.context, symmetry)
            if augment and random.random() < _WITHOUT_SIGNAL:
                context = context.without_signal()
            contexts.append((context.values, context.gram))
    source, target = map(torch.cat, zip(*pairs, strict=True))
    joined = Context(*map(torch.cat, zip(*contexts, strict=True))) if contexts else None
    return Batch(*model.present(source, target), Sites(mask, device), joined)


def _window(example: Example, size: int, random: np.random.Generator) -> Tensor:
    centre = example.voxels[random.integers(len(example.voxels))].numpy()
    corner = np.clip(centre - size // 2, 0, np.maximum(np.array(example.rows.shape) - size, 0))
    return example.rows[tuple(slice(start, start + size) for start in corner.tolist())]
