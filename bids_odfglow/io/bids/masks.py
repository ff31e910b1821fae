"""Finding the brain mask that belongs to a scan, among files that someone else made."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bids_odfglow.errors import InputError
from bids_odfglow.io.bids.names import BidsFile, children, files_in
from bids_odfglow.io.text import existing
from bids_odfglow.records.scans import Scan

_FORM = "sub-<label>[_ses-<label>]_desc-brain_mask.nii.gz"


class MaskFolder:
    """The user's masks: all in one folder, or laid out as a derivative dataset."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not self._loose and not any(
            p.name.startswith("sub-") and p.is_dir() for p in children(folder)
        ):
            raise InputError(folder, f"holds no masks; --masks expects names like {_FORM}")

    @cached_property
    def _loose(self) -> list[BidsFile]:
        return list(filter(_is_brain_mask, files_in(self.folder)))

    def attach(self, scan: Scan) -> Scan:
        """The scan with its mask or, if it has none here, with a note."""
        participant = self.folder / f"sub-{scan.name.participant}"
        session = participant / ("" if scan.name.session is None else f"ses-{scan.name.session}")
        places = (session / "dwi", session, participant, session / "anat", participant / "anat")
        first, *others = (files_in(place) for place in places)
        for files in (first, self._loose, *others):
            if mask := best_mask(scan, files):
                return replace(scan, mask=mask)
        note = f"--masks has no mask named like {_FORM} for this scan, so none was taken from it."
        return replace(scan, notes=(*scan.notes, note))


def best_mask(scan: Scan, files: Iterable[BidsFile]) -> Path | None:
    """The brain mask whose name says most about the scan, and nothing that is untrue of it."""
    entities = _entities(scan)
    fitting = [f for f in files if _is_brain_mask(f) and f.applies_to(entities, ["desc", "label"])]
    return existing(max(fitting, key=lambda file: len(file.entities)).path) if fitting else None


def _entities(scan: Scan) -> Mapping[str, str]:
    """Those of the first run, whose grid the scan takes."""
    name = {
        "sub": scan.name.participant,
        "ses": scan.name.session or "",
        **dict(scan.name.entities),
    }
    first = BidsFile.parsed(scan.runs[0].image)
    return {**(first.entities if first else {}), **name}


def _is_brain_mask(file: BidsFile) -> bool:
    of_brain = all(file.entities.get(key, "brain").lower() == "brain" for key in ("desc", "label"))
    named = file.suffix in ("mask", "brainmask") and "sub" in file.entities
    return file.is_image and named and of_brain
