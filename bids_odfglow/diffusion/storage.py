"""The order in which a grid's voxels are stored, which no result may depend on."""

import hashlib
from dataclasses import replace
from typing import Self

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.diffusion.gradients import Floats
from bids_odfglow.diffusion.series import PhaseEncoding, Series
from bids_odfglow.geometry.symmetries import Symmetry, nearest_ras, voxel_axes

RAS = np.eye(4)


class Reordering(Symmetry):
    """A symmetry as it acts on a scan: on its shape, affine and phase encoding too."""

    @classmethod
    def between(cls, affine: Floats, like: Floats = RAS) -> Self:
        """The reordering that points a grid's axes most nearly along those of another."""
        symmetry, _ = nearest_ras(voxel_axes(like).T @ affine[:3, :3])
        return cls(symmetry.order, symmetry.flipped)

    def shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(shape[old] for old in self.order)

    def affine(self, affine: Floats, shape: tuple[int, ...]) -> Floats:
        """The new affine, from the old affine and the old shape."""
        moved = affine[:, [*self.order, 3]]
        for new in self.flipped:
            moved[:, 3] += moved[:, new] * (shape[self.order[new]] - 1)
            moved[:, new] *= -1
        return moved

    def encoding(self, encoding: PhaseEncoding) -> PhaseEncoding:
        if encoding.axis is None:
            return encoding
        axis = self.order.index(encoding.axis)
        if encoding.polarity is not None and axis in self.flipped:
            return replace(encoding, axis=axis, polarity=1 if encoding.polarity < 0 else -1)
        return replace(encoding, axis=axis)


def voxel_hash(series: Series) -> str:
    """Of the voxels alone, so the same whatever the file's name, compression and storage order."""
    to_ras, digest = Reordering.between(series.affine), hashlib.sha256()
    for volume in series.signal.unbind(-1):
        slices = to_ras.values(volume).permute(2, 1, 0)
        # Some 32 slices tell scans apart. Adding zero makes the two signed zeros one.
        sample = slices[:: 1 + len(slices) // 32] + 0.0
        digest.update(sample.contiguous().numpy().data)
    return digest.hexdigest()


def empty_image(shape: tuple[int, ...], volumes: int) -> Tensor:
    """Room for (x, y, z, volumes), laid out as a file is."""
    # NumPy asks the kernel for huge pages, which fill much faster than torch's small ones.
    return torch.from_numpy(np.empty((*shape, volumes), np.float32, order="F"))
