"""A dataset's participants and their scans, for raw BIDS, QSIPrep's derivatives and HCP's folders.

Headers, tables and sidecars are read only for the participant who is asked for, and voxels never.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bids_odfglow.errors import InputError
from bids_odfglow.io.bids.index import Index
from bids_odfglow.io.bids.joining import TENSOR_DIRECTIONS, Acquisition, assemble_scans, names_runs
from bids_odfglow.io.bids.masks import MaskFolder, best_mask
from bids_odfglow.io.bids.names import (
    IMAGE_EXTENSIONS,
    BidsFile,
    children,
    files_in,
    inherited,
    session_folders,
)
from bids_odfglow.io.bids.sidecars import Metadata
from bids_odfglow.io.formats.gradients import run_table
from bids_odfglow.io.formats.images import read_header
from bids_odfglow.io.text import existing, read_json
from bids_odfglow.records.scans import Run, Scan, ScanName
from bids_odfglow.settings import Settings


class Dataset(ABC):
    """The scans under a folder, as the settings select them."""

    def __init__(self, root: Path, settings: Settings) -> None:
        self.root = root
        self._b0_threshold = settings.b0_threshold
        self._masks = None if settings.masks is None else MaskFolder(settings.masks)
        self._known: dict[str, tuple[Scan, ...]] = {}

    @property
    @abstractmethod
    def participants(self) -> tuple[str, ...]:
        """Everyone's label, sorted, whether or not they have diffusion data."""

    def scans(self, participant: str) -> tuple[Scan, ...]:
        """A participant's scans. An `InputError` concerns this participant alone."""
        if participant not in self._known:
            scans = self._find(participant)
            self._known[participant] = tuple(
                map(self._masks.attach, scans) if self._masks else scans
            )
        return self._known[participant]

    @abstractmethod
    def _find(self, participant: str) -> Iterator[Scan]: ...


class RawDataset(Dataset):
    """BIDS as the scanner's converter leaves it."""

    def __init__(self, root: Path, settings: Settings) -> None:
        super().__init__(root, settings)
        self._index = Index(
            root, settings.participant_label, settings.bids_filter_file, settings.bids_database_dir
        )

    @cached_property
    def participants(self) -> tuple[str, ...]:
        return tuple(sorted(path.name.removeprefix("sub-") for path in _subjects(self.root)))

    @cached_property
    def _top_files(self) -> list[BidsFile]:
        return files_in(self.root)

    def _find(self, participant: str) -> Iterator[Scan]:
        home = self.root / f"sub-{participant}"
        for session, folder in session_folders(home):
            files = [*self._top_files, *files_in(home), *(files_in(folder) if session else [])]
            name = ScanName(participant, session)
            yield from self._session(name, folder, [*files, *files_in(folder / "dwi")])

    def _session(self, name: ScanName, folder: Path, files: list[BidsFile]) -> Iterator[Scan]:
        images = self._images(files, "dwi", "dwi")
        for image in images:
            # Participants' folders are often copied without the description that names the maker.
            if _is_qsipreps(image) and inherited(image, ".b", files):
                raise InputError(image.path, "is QSIPrep's output; add --input-type qsiprep")
        runs = [self._acquisition(image, files) for image in images]
        if not runs:
            return
        files = [*files, *files_in(folder / "fmap")]
        fieldmaps = [self._acquisition(epi, files) for epi in self._meant_for(runs, files, "epi")]
        notes = [
            f"{image.path.name} was not used: only reverse phase encoding corrects distortion."
            for suffix in ("phasediff", "phase1", "fieldmap")
            for image in self._meant_for(runs, files, suffix)
        ]
        for scan in assemble_scans(name, runs, fieldmaps, self._b0_threshold):
            yield replace(scan, notes=(*scan.notes, *notes))

    def _meant_for(
        self, runs: Sequence[Acquisition], files: Sequence[BidsFile], suffix: str
    ) -> Iterator[BidsFile]:
        """Field maps, less those of other modalities, which may be broken or never fetched."""
        for image in self._images(files, "fmap", suffix):
            if names_runs(_metadata(image, files), runs) is not False:
                yield image

    def _images(self, files: Sequence[BidsFile], datatype: str, suffix: str) -> list[BidsFile]:
        images = [
            file
            for file in files
            if file.is_image
            and (file.path.parent.name, file.suffix) == (datatype, suffix)
            and file.entities.get("part", "mag") == "mag"
            and self._is_indexed(file.path.relative_to(self.root))
        ]
        for index, image in enumerate(images):
            owner = image.path.relative_to(self.root).parts[0]
            if not image.path.name.startswith(f"{owner}_"):
                raise InputError(
                    image.path, f"lies in {owner}, but is not named so; move or rename it"
                )
            for twin in images[:index]:
                if {**twin.entities, "part": "mag"} == {**image.entities, "part": "mag"}:
                    raise InputError(image.path, f"is the same run as {twin.path.name}; keep one")
        return images

    def _is_indexed(self, source: Path) -> bool:
        return source in self._index.images(source.parts[0].removeprefix("sub-"))

    def _acquisition(self, image: BidsFile, files: Sequence[BidsFile]) -> Acquisition:
        header = read_header(image.path)
        metadata = _metadata(image, files)
        source = image.path.relative_to(self.root).as_posix()
        bare = Run(source, image.path, encoding=metadata.phase_encoding())
        run = self._with_tables(bare, image, files)
        try:
            table = run_table(run, self._b0_threshold).table
        except InputError as error:
            # A table that was written for a dataset's main runs also reaches their b0-only ones.
            own = any(_stem(path) == _stem(image.path) for path in (run.bval, run.bvec) if path)
            if own or error.path != image.path or header.volumes > TENSOR_DIRECTIONS:
                raise
            run, table = bare, run_table(bare, self._b0_threshold).table
        return Acquisition(run, image.entities, header, table, metadata)

    def _with_tables(self, run: Run, image: BidsFile, files: Sequence[BidsFile]) -> Run:
        bval, bvec = (inherited(image, extension, files) for extension in (".bval", ".bvec"))
        return replace(
            run, bval=bval[-1].path if bval else None, bvec=bvec[-1].path if bvec else None
        )


class QsiprepDataset(RawDataset):
    """QSIPrep's corrected images, in the participant's own space."""

    def _session(self, name: ScanName, folder: Path, files: list[BidsFile]) -> Iterator[Scan]:
        images = self._images(files, "dwi", "dwi")
        runs = [self._acquisition(image, files) for image in images if _is_qsipreps(image)]
        for scan in assemble_scans(name, runs, [], self._b0_threshold) if runs else []:
            first = next(run for run in runs if run.run == scan.runs[0])
            confounds = [
                existing(file.path)
                for file in files
                if "confounds" in (file.suffix, file.entities.get("desc"))
                and file.extension == ".tsv"
                and file.applies_to(first.entities, ["desc"])
            ]
            own = confounds[0] if len(confounds) == len(scan.runs) == 1 else None
            yield replace(scan, mask=best_mask(scan, files), confounds=own)

    def _with_tables(self, run: Run, image: BidsFile, files: Sequence[BidsFile]) -> Run:
        """QSIPrep's `.bvec` is in plain voxel axes, and its `.b` in scanner axes."""
        for table in inherited(image, ".b", files):
            if table.path.is_file():
                return replace(run, bval=table.path, bvec=table.path, bvec_frame="scanner")
        return replace(super()._with_tables(run, image, files), bvec_frame="lps_voxel")


class HcpDataset(Dataset):
    """The Human Connectome Project's young adults: <id>/T1w/Diffusion."""

    @cached_property
    def participants(self) -> tuple[str, ...]:
        return tuple(sorted(path.name for path in _hcp_subjects(self.root)))

    def _find(self, participant: str) -> Iterator[Scan]:
        folder = self.root / participant / "T1w" / "Diffusion"
        held = {
            _stem(path): path
            for path in children(folder)
            if path.name.removeprefix(_stem(path)) in IMAGE_EXTENSIONS
        }
        if "data" not in held:
            return
        image, mask = held["data"], held.get("nodif_brain_mask")
        run = Run(
            image.relative_to(self.root).as_posix(), image, folder / "bvals", folder / "bvecs"
        )
        run_table(run, self._b0_threshold)
        notes = ["Gradient nonlinearity (grad_dev) is not corrected for."] * ("grad_dev" in held)
        yield Scan(ScanName(participant), (run,), mask=mask and existing(mask), notes=tuple(notes))


def open_dataset(settings: Settings) -> Dataset:
    """The dataset at `settings.bids_dir`, if it is of the type that the settings say."""
    root = settings.bids_dir
    if not root.is_dir():
        raise InputError(root, "is not a folder")
    if not _subjects(root) and _subjects(root / "qsiprep"):
        root = root / "qsiprep"
    if settings.input_type == "hcpya":
        if not _hcp_subjects(root):
            raise InputError(root, "holds no <id>/T1w folders, as --input-type hcpya expects")
        return HcpDataset(root, settings)
    if not _subjects(root):
        hint = "add --input-type hcpya" if _hcp_subjects(root) else "give the dataset's top folder"
        raise InputError(root, f"holds no sub-<label> folders; {hint}")
    if settings.input_type == "qsiprep":
        return QsiprepDataset(root, settings)
    if root != settings.bids_dir or _made_by_qsiprep(root):
        raise InputError(root, "holds QSIPrep's outputs; add --input-type qsiprep")
    return RawDataset(root, settings)


def _made_by_qsiprep(root: Path) -> bool:
    """Read as raw BIDS, QSIPrep's gradient tables would come out mirrored."""
    path = root / "dataset_description.json"
    description = read_json(path) if path.is_file() else {}
    makers = [description.get(key) for key in ("GeneratedBy", "PipelineDescription")]
    return "qsiprep" in str(makers).lower()


def _is_qsipreps(image: BidsFile) -> bool:
    """Whether an image is named as QSIPrep names its result in the participant's own space."""
    entities = image.entities
    return entities.get("desc") == "preproc" and entities.get("space", "ACPC") in ("ACPC", "T1w")


def _metadata(image: BidsFile, files: Sequence[BidsFile]) -> Metadata:
    return Metadata.merged(file.path for file in inherited(image, ".json", files))


def _subjects(root: Path) -> list[Path]:
    return [path for path in children(root) if path.name.startswith("sub-") and path.is_dir()]


def _hcp_subjects(root: Path) -> list[Path]:
    return [path for path in children(root) if path.name.isalnum() and (path / "T1w").is_dir()]


def _stem(path: Path) -> str:
    return path.name.partition(".")[0]
