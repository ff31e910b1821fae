"""What the pages are made from. This module imports nothing that draws."""

from dataclasses import dataclass
from pathlib import Path

from bids_odfglow.records.group import GroupResult
from bids_odfglow.records.scans import Accuracy, Fits, Generated, Identity, Run, ScanName, Trained
from bids_odfglow.settings import InputType


@dataclass(frozen=True)
class Choices:
    """The settings that pages depend on, and that no sidecar records."""

    input_type: InputType = "bids"
    b0_threshold: float = 50.0
    seed: int = 0
    sloppy: bool = False


@dataclass(frozen=True)
class ScanResults:
    fits: Fits
    raw: Run | None = None
    """The first run as it was acquired, if it was corrected here."""
    generated: Generated | None = None
    model_file: Path | None = None
    """None if the file that generated the ODFs has gone or changed."""
    accuracies: tuple[Accuracy, ...] = ()

    @property
    def name(self) -> ScanName:
        return self.fits.scan.name


@dataclass(frozen=True)
class ParticipantResults:
    label: str
    scans: tuple[ScanResults, ...] = ()
    unfitted: tuple[ScanName, ...] = ()
    failures: tuple[str, ...] = ()


@dataclass(frozen=True)
class StudyResults:
    """A group test, with all that it was made from. It is void once any of these files changes."""

    test: GroupResult
    participants: tuple[ParticipantResults, ...]
    choices: Choices
    accuracies: tuple[Accuracy, ...] = ()
    identity: Identity | None = None
    models: tuple[Trained, ...] = ()


@dataclass(frozen=True)
class Report:
    files: tuple[Path, ...]
