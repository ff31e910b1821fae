"""A cohort's points on the template, read from disk a run of voxels at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from bids_odfglow.records.scans import ScanName
from bids_odfglow.records.template import CommonSpace, Measure


class PointFiles:
    """One .npy (voxels, size) a participant, sliced as a tensor (voxels, participants, size)."""

    def __init__(self, paths: Sequence[Path]) -> None:
        self._paths = paths
        voxels, size = np.load(paths[0], mmap_mode="r").shape
        self.shape = (voxels, len(paths), size)

    def __getitem__(self, voxels: slice, /) -> Tensor:
        points = np.empty((len(range(self.shape[0])[voxels]), *self.shape[1:]), dtype=np.float32)
        for participant, path in enumerate(self._paths):
            # A map that stayed open would keep its pages in this process's memory.
            points[:, participant] = np.load(path, mmap_mode="r")[voxels]
        return torch.from_numpy(points)


def measure_files(space: CommonSpace, measure: Measure, names: Sequence[ScanName]) -> PointFiles:
    """One measure of these scans, in this order."""
    files = {scan.name: path for scan in space.normalized if (path := scan.points(measure))}
    return PointFiles([files[name] for name in names])
