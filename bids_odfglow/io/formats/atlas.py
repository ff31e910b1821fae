"""An atlas: a label image in MNI152 space, and the table of its names."""

import csv
import re
from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor

from bids_odfglow.diffusion.grids import transformed
from bids_odfglow.errors import InputError
from bids_odfglow.io.formats.images import read_header, read_image
from bids_odfglow.io.formats.tables import delimiter_in
from bids_odfglow.io.formats.warps import read_grid
from bids_odfglow.io.text import read_text
from bids_odfglow.records.template import Template
from bids_odfglow.stats.regions import Atlas

_INDEX_COLUMNS = ("index", "id", "label", "value")
_NAME_COLUMNS = ("name", "region", "label")
_WHOLE = re.compile(r"\d{1,9}(\.0*)?")
_NUMBERED = re.compile(r'(^|[\t,;] *)"?\d+(\.0*)?"?($|[\s,;]+)')
"""A cell that holds a label's number, with what parts it from its neighbours."""
_MOST_REGIONS = 2000
_LEAST_INSIDE = 0.5
"""The share of an atlas's labelled voxels that any atlas in MNI152 space has within this box."""
_MNI_BOX = ((-80.0, -115.0, -80.0), (80.0, 80.0, 90.0))
_ROUNDING = 0.01
"""Labels stored with a scale factor come back a little off."""


def read_atlas(files: tuple[Path, ...], template: Template, mask: Tensor) -> Atlas:
    """`files` are a label image and, optionally, its table of names."""
    labels, regions = labels_on_template(files[0], template)[mask].unique(return_inverse=True)
    if not labels.any():
        raise InputError(files[0], "labels no voxel of the analysis mask")
    return Atlas(labels, regions, read_region_names(files[1]) if files[1:] else {})


def check_atlas(files: tuple[Path, ...]) -> None:
    """Refuse now what would otherwise fail after all the work."""
    if (count := len(read_labels(files[0]).unique()) - 1) > _MOST_REGIONS:
        raise InputError(files[0], f"has {count} labels, and the limit is {_MOST_REGIONS}")
    for table in files[1:]:
        read_region_names(table)


def read_labels(atlas: Path) -> Tensor:
    """An atlas's labels (x, y, z) on its own grid. 0 is the background, and so is NaN."""
    header = read_header(atlas)
    if header.volumes > 1:
        raise InputError(atlas, f"has {header.volumes} volumes; give one volume of integer labels")
    values = read_image(atlas)[..., 0].nan_to_num(0.0, -1.0, -1.0)
    labels = values.round().long()
    if (values - labels).abs().max() > _ROUNDING or labels.min() < 0:
        raise InputError(
            atlas, "holds fractions or negative values; labels are whole numbers, 0 for none"
        )
    if not labels.any():
        raise InputError(atlas, "has no label other than 0")
    positions = transformed(header.affine, labels.nonzero().T.float()).T
    low, high = torch.tensor(_MNI_BOX)
    if ((low < positions) & (positions < high)).all(1).float().mean() < _LEAST_INSIDE:
        raise InputError(atlas, "lies mostly outside MNI152's brain; check its affine")
    return labels


def labels_on_template(atlas: Path, template: Template) -> Tensor:
    """The label (x, y, z) at the centre of each template voxel."""
    labels = read_labels(atlas)
    if not template.in_mni:
        raise InputError(
            atlas,
            "cannot be used, as the cohort's template aligns poorly with MNI152 "
            f"(correlation {template.mni_correlation:.2f}); leave out --atlas",
        )
    return read_grid(atlas).nearest(labels, read_grid(template.fa).positions(labels.device))


def read_region_names(path: Path) -> dict[int, str]:
    """Names by label, from a BIDS `dseg.tsv` or from lines of a number and then a name."""
    stripped = (line.strip(" ") for line in read_text(path).splitlines())
    lines = [line for line in stripped if line.strip("\t,; ") and not line.startswith("#")]
    above = list(takewhile(lambda line: not _NUMBERED.search(line), lines))
    # Names may hold commas, so only what stands around the first number shows the delimiter.
    number = next(filter(None, map(_NUMBERED.search, lines)), None)
    delimiter = delimiter_in(number[0] if number else "")
    try:
        header = _cells(above[-1].casefold(), delimiter) if above else []
        rows = [_cells(line, delimiter) for line in lines[len(above) :]]
    except csv.Error as error:
        raise InputError(path, f"is not a table of region names ({error})") from error
    index = next((header.index(each) for each in _INDEX_COLUMNS if each in header), 0)
    named = (header.index(each) for each in _NAME_COLUMNS if each in header)
    name = next((column for column in named if column != index), 1)
    names: dict[int, str] = {}
    for row in rows:
        if len(row) <= max(index, name) or not _WHOLE.fullmatch(row[index]):
            line = " ".join(row).strip()[:40]
            raise InputError(path, f"'{line}' is not a label's number and its name")
        if names.setdefault(int(float(row[index])), row[name]) != row[name]:
            raise InputError(path, f"gives label {row[index]} two names; keep one")
    if not any(names.values()):
        raise InputError(path, "names no regions; give a label's number and its name on each line")
    return {label: text for label, text in names.items() if text}


def _cells(line: str, delimiter: str) -> list[str]:
    if delimiter != " " and delimiter in line:
        row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        return [" ".join(cell.split()) for cell in row]
    words = line.split()
    # FreeSurfer's tables end a line with four numbers, for a colour.
    if len(words) > 5 and all(map(str.isdigit, words[-4:])):
        del words[-4:]
    return [words[0], " ".join(words[1:])]
