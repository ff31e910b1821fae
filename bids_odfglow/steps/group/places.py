"""Where the differences lie: tables of clusters and of atlas regions."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

from bids_odfglow.errors import InputError
from bids_odfglow.io.derivatives.group import GroupWriter
from bids_odfglow.io.formats.region_names import read_region_names
from bids_odfglow.records.template import Template
from bids_odfglow.stats.multiplicity import ALPHA
from bids_odfglow.stats.permutation import PermutationResult
from bids_odfglow.stats.regions import clusters, region_tests
from bids_odfglow.steps.group.atlas import labels_on_template, read_labels

_MOST_REGIONS = 2000
_CLUSTER_COLUMNS = (
    *("correction", "cluster", "voxels", "volume_mm3", "x", "y", "z"),
    *("peak_z", "p", "mean_effect", "region"),
)


@dataclass(frozen=True, eq=False)
class Atlas:
    """The labels that occur in the analysis mask."""

    labels: Tensor
    """(regions,), where 0 is the background."""
    regions: Tensor
    """(mask voxels,): indices into `labels`."""
    names: Mapping[int, str]

    @classmethod
    def read(cls, files: tuple[Path, ...], template: Template, mask: Tensor) -> Self:
        """`files` are a label image and, optionally, its table of names."""
        labels, regions = labels_on_template(files[0], template)[mask].unique(return_inverse=True)
        if not labels.any():
            raise InputError(files[0], "labels no voxel of the analysis mask")
        return cls(labels, regions, read_region_names(files[1]) if files[1:] else {})

    def name(self, region: int) -> str | None:
        label = int(self.labels[region])
        return self.names.get(label, str(label)) if label else None


def check_atlas(files: tuple[Path, ...]) -> None:
    """Refuse now what would otherwise fail after all the work."""
    if (count := len(read_labels(files[0]).unique()) - 1) > _MOST_REGIONS:
        raise InputError(files[0], f"has {count} labels, and the limit is {_MOST_REGIONS}")
    for table in files[1:]:
        read_region_names(table)


def write_clusters(
    path: Path, maps: Mapping[str, Tensor], grid: GroupWriter, atlas: Atlas | None
) -> Path:
    """The clusters that survive each family-wise correction, with their peaks in millimetres."""
    import pandas as pd

    from bids_odfglow.io.formats.tables import write_tsv

    affine, rows = torch.from_numpy(grid.affine), []
    positions = grid.mask.nonzero().double() @ affine[:3, :3].T + affine[:3, 3]
    voxel_volume = float(affine[:3, :3].det().abs())
    for correction in ("ptfce", "pfwe"):
        for number, voxels in enumerate(clusters(maps[correction] < ALPHA, grid.mask), 1):
            peak = voxels[maps["z"][voxels].argmax()]
            rows.append((
                correction,
                number,
                len(voxels),
                round(len(voxels) * voxel_volume, 1),
                *(round(mm, 1) for mm in positions[peak].tolist()),
                _shown(maps["z"][peak]),
                _shown(maps[correction][peak]),
                _shown(maps["effect"][voxels].mean()),
                atlas and atlas.name(int(atlas.regions[peak])),
            ))  # fmt: skip
    return write_tsv(path, pd.DataFrame(rows, columns=_CLUSTER_COLUMNS, dtype=object))


def write_regions(path: Path, outcome: PermutationResult, atlas: Atlas) -> Path:
    """A test of each labelled region that has a usable voxel."""
    import pandas as pd

    from bids_odfglow.io.formats.tables import write_tsv

    sizes = atlas.regions[outcome.usable].bincount(minlength=len(atlas.labels))
    chosen = ((atlas.labels > 0) & (sizes > 0)).nonzero()[:, 0]
    effects = atlas.regions.bincount(outcome.effect) / sizes
    numbers = {**vars(region_tests(outcome.region_sums[chosen])), "mean_effect": effects[chosen]}
    columns = {
        "index": atlas.labels[chosen].tolist(),
        "name": [atlas.name(int(region)) for region in chosen],
        "voxels": sizes[chosen].tolist(),
        **{name: [_shown(value) for value in values] for name, values in numbers.items()},
    }
    return write_tsv(path, pd.DataFrame(columns, dtype=object))


def _shown(value: Tensor) -> float:
    """Five digits keep any p-value on its own side of a threshold."""
    return float(f"{float(value):.5g}")
