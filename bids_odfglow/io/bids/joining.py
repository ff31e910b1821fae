"""Which runs of a session make one scan, and which only serve to correct its distortion."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bids_odfglow.diffusion.gradients import Floats, GradientTable
from bids_odfglow.errors import InputError
from bids_odfglow.geometry.symmetries import voxel_axes
from bids_odfglow.io.bids.sidecars import Metadata
from bids_odfglow.io.formats.images import Header
from bids_odfglow.records.scans import Run, Scan, ScanName

TENSOR_DIRECTIONS = 6
VOXEL_TOLERANCE = 0.02
ECHO_TOLERANCE = 0.05
"""Echo times this close change the contrast between white and grey matter by about 1%."""
SHARED_SLAB = 0.6
"""A scan keeps only what all its runs cover, so a run must share this much of the slab."""

_NAME_PARTS_OF_A_SCAN = ("acq", "dir", "run", "part")
"""Others mark versions of the same measurements (`rec`), or parts of the head (`chunk`)."""
_NOT_IN_NAMES = ("sub", "ses", "part", "desc")


@dataclass(frozen=True, eq=False)
class Acquisition:
    """A run, with what its name, header, table and sidecars say."""

    run: Run
    entities: Mapping[str, str]
    header: Header
    table: GradientTable
    metadata: Metadata

    @property
    def weighted(self) -> int:
        return int(self.table.weighted.sum())

    @property
    def voxel_size(self) -> Floats:
        return np.sort(np.linalg.norm(self.header.affine[:3, :3], axis=0))

    @property
    def blip(self) -> Floats:
        """The direction of phase encoding in scanner axes; zero if it is not stated."""
        encoding = self.run.encoding
        axis = voxel_axes(self.header.affine)[:, encoding.axis or 0]
        return np.asarray(axis * (encoding.polarity or 0))

    def opposes(self, other: "Acquisition") -> bool:
        return bool(self.blip @ other.blip < -0.8)


def assemble_scans(
    name: ScanName, runs: Sequence[Acquisition], fieldmaps: Sequence[Acquisition], threshold: float
) -> list[Scan]:
    """The scans of one session. Whatever is not used is named in their notes."""
    groups: list[list[Acquisition]] = []
    # The run with most directions sets each scan's voxel size, echo time and phase encoding.
    for run in sorted(runs, key=lambda run: -run.weighted):
        group = next((group for group in groups if _apart(group[0], run) is None), None)
        if group is not None:
            group.append(run)
        elif run.weighted:
            groups.append([run])
    if not groups:
        cause = "has no .bval and .bvec"
        if any(run.run.bval for run in runs):
            cause = (
                f"has no volume with a direction and a b-value above {threshold:g}; "
                "b-values must be in s/mm^2"
            )
        raise InputError(max(runs, key=lambda run: run.header.volumes).run.image, cause)

    groups = [groups[0], *(group for group in groups[1:] if _stands_alone(group, groups[0][0]))]
    members = [[run for run in runs if run in group and _joins(run, group)] for group in groups]
    spare = [run for run in runs if not any(run in joined for joined in members)]
    names = _names(name, members)
    scans = []
    for own_name, joined, (main, *_) in zip(names, members, groups, strict=True):
        offered = [*spare, *(each for each in fieldmaps if _is_for(each, joined))]
        reverse = [run for run in offered if _serves(run, joined)]
        notes = [
            *(_unused(run, main) for run in offered if run not in reverse),
            *(_not_fitted(run) for run in reverse if run.weighted),
            *(_separate(other[0], main) for other in groups if other[0] is not main),
        ]
        scans.append(Scan(own_name, _runs(joined), _runs(reverse), notes=tuple(notes)))
    return sorted(scans, key=lambda scan: str(scan.name))


def _apart(main: Acquisition, run: Acquisition) -> str | None:
    """Why two runs cannot be fitted together, if they cannot."""
    for key in sorted({*main.entities, *run.entities}.difference(_NAME_PARTS_OF_A_SCAN)):
        if main.entities.get(key) != run.entities.get(key):
            return f"its {key} label differs"
    if not _same_voxels(main, run):
        return "its voxel size differs"
    if not _same_slab(main, run):
        return "it covers another part of the head"
    parts = [each.metadata.labels("MultipartID") for each in (main, run)]
    if all(parts):
        return None if parts[0] == parts[1] else "its MultipartID differs"
    first, second = (each.metadata.number("EchoTime") for each in (main, run))
    if first and second and not math.isclose(first, second, rel_tol=ECHO_TOLERANCE):
        return "its echo time differs (one MultipartID in both sidecars joins them regardless)"
    return None


def _same_voxels(first: Acquisition, second: Acquisition) -> bool:
    return np.allclose(first.voxel_size, second.voxel_size, rtol=VOXEL_TOLERANCE)


def _same_slab(first: Acquisition, second: Acquisition) -> bool:
    """Whether, by their headers, two runs overlap across the first one's thinnest extent."""
    headers = first.header, second.header
    extents = np.array([np.linalg.norm(h.affine[:3, :3], axis=0) * h.shape for h in headers])
    centres = [h.affine[:3] @ [*(np.array(h.shape) - 1) / 2, 1] for h in headers]
    across = voxel_axes(first.header.affine)[:, extents[0].argmin()]
    thickness, offset = extents.min(1), abs((centres[0] - centres[1]) @ across)
    return bool(min(*thickness, thickness.mean() - offset) >= SHARED_SLAB * thickness.max())


def _stands_alone(group: Sequence[Acquisition], main: Acquisition) -> bool:
    table = GradientTable.joined([run.table for run in group])
    enough = table.b0.any() and table.direction_count() >= TENSOR_DIRECTIONS
    return bool(enough) and not all(
        _is_short(run, main) and _encoding_differs(run, main) for run in group
    )


def _joins(run: Acquisition, group: Sequence[Acquisition]) -> bool:
    """Whether a run adds to the fit, and not just a few volumes that are distorted otherwise."""
    main = group[0]
    if run.run.bval is None or not len(run.table):
        return False
    if not _is_short(run, main) or any(
        not _is_short(other, main) and not _encoding_differs(run, other) for other in group
    ):
        return True
    return not any(other.table.b0.any() for other in group if not _encoding_differs(other, main))


def _is_short(run: Acquisition, main: Acquisition) -> bool:
    return run.weighted <= min(TENSOR_DIRECTIONS, main.weighted // 2)


def _encoding_differs(run: Acquisition, other: Acquisition) -> bool:
    """Whether the phase encoding differs or, where it is not stated, the names suggest so."""
    if run.blip.any() and other.blip.any():
        return bool(run.blip @ other.blip < 0.8)
    keys = ("dir",) if run.weighted else ("dir", "acq")
    return any(run.entities.get(key) != other.entities.get(key) for key in keys)


def _is_for(fieldmap: Acquisition, runs: Sequence[Acquisition]) -> bool:
    named = names_runs(fieldmap.metadata, runs)
    return any(_same_voxels(fieldmap, run) for run in runs) if named is None else named


def names_runs(fieldmap: Metadata, runs: Sequence[Acquisition]) -> bool | None:
    """Whether a field map says that it is for one of these runs; None if it names no image."""
    identifiers, intended = fieldmap.labels("B0FieldIdentifier"), fieldmap.intended_for()
    if not identifiers and not intended:
        return None
    return any(
        run.run.image.name.partition(".")[0] in intended
        or identifiers & run.metadata.labels("B0FieldSource")
        or identifiers & run.metadata.labels("B0FieldIdentifier")
        for run in runs
    )


def _serves(run: Acquisition, joined: Sequence[Acquisition]) -> bool:
    return bool(run.table.b0.any()) and any(
        run.opposes(other) and _same_slab(other, run) for other in joined
    )


def _names(session: ScanName, scans: Sequence[Sequence[Acquisition]]) -> list[ScanName]:
    """The entities that a scan's runs share or, if those do not tell scans apart, its first's."""

    def shared(runs: Sequence[Acquisition]) -> ScanName:
        pairs = (pair for pair in runs[0].entities.items() if pair[0] not in _NOT_IN_NAMES)
        kept = (pair for pair in pairs if all(pair in run.entities.items() for run in runs))
        return replace(session, entities=tuple(kept))

    uses = Counter(map(shared, scans))
    names = [shared(runs if uses[shared(runs)] == 1 else runs[:1]) for runs in scans]
    for name, runs in zip(names, scans, strict=True):
        if names.count(name) > 1:
            cause = f"another image would also be written as {name}; use --bids-filter-file"
            raise InputError(runs[0].run.image, cause)
    return names


def _runs(acquisitions: Sequence[Acquisition]) -> tuple[Run, ...]:
    return tuple(acquisition.run for acquisition in acquisitions)


def _unused(run: Acquisition, main: Acquisition) -> str:
    if not len(run.table):
        return f"{run.run.image.name} was not used: like a trace image, it has no directions."
    if not _same_slab(main, run):
        return f"{run.run.image.name} was not used: it covers another part of the head."
    if run.run.bval is None and "/dwi/" in run.run.source:
        unfit = "it has no .bval and .bvec"
    else:
        unfit = (run.weighted and _apart(main, run)) or "it has too few directions to be fitted"
    if not (run.blip.any() and main.blip.any()):
        useless = "the sidecars do not state both runs' PhaseEncodingDirection"
    else:
        useless = "it has no b0" if run.opposes(main) else "its phase encoding is not the reverse"
    return f"{run.run.image.name} was not used: {unfit}, and {useless}."


def _not_fitted(run: Acquisition) -> str:
    return (
        f"{run.run.image.name} serves only to correct distortion, "
        f"so its {run.weighted} weighted volumes were left out."
    )


def _separate(other: Acquisition, main: Acquisition) -> str:
    return f"{other.run.image.name} belongs to another scan, as {_apart(main, other)}."
