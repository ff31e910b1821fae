"""Short scans cut from long ones, with their references and MRtrix3's results, kept in a folder.

Nothing here depends on a model, and each file is made once.
"""

import json
import os
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from torch import Tensor

from benchmarks.studies.short_scan_measures import Brain, Prediction, Reference
from bids_odfglow import api
from bids_odfglow.diffusion.accuracy import white_matter
from bids_odfglow.diffusion.gradients import GradientTable
from bids_odfglow.diffusion.mask import brain_mask
from bids_odfglow.diffusion.odf import fit_csa
from bids_odfglow.diffusion.series import Series
from bids_odfglow.diffusion.short_scan import draw_short_scan, remaining_volumes
from bids_odfglow.diffusion.tensor import fit_tensors, fractional_anisotropy

STREAMLINES = 5000
DIRECT_ORDER = 4


@dataclass(frozen=True)
class LongScan:
    image: Path
    cache: Path

    @property
    def dataset(self) -> Path:
        return self.image.parents[2]

    @property
    def participant(self) -> str:
        return self.image.parents[1].name.removeprefix("sub-")

    @property
    def name(self) -> str:
        return self.dataset.name + self.participant

    @property
    def folder(self) -> Path:
        return self.cache / self.name

    @cached_property
    def series(self) -> Series:
        return api.read_scan(self.image, *tables_of(self.image))

    @cached_property
    def brain(self) -> Brain:
        def make(path: Path) -> None:
            mask = brain_mask(self.series)
            white, tensors = torch.zeros_like(mask), torch.zeros(*mask.shape, 6)
            tensors[mask] = fit_tensors(self.series.signal[mask], self.series.table)
            white[mask] = white_matter(mask, fractional_anisotropy(tensors[mask]))
            torch.save(vars(Brain(mask, white, tensors, torch.tensor(self.series.affine))), path)

        return Brain(**torch.load(kept(self.folder / "brain.pt", make)))

    def region(self, name: str) -> Path:
        """`mask` or `white`, as an image."""
        values = getattr(self.brain, name).numpy().astype(np.uint8)
        image = nib.Nifti1Image(values, self.brain.affine.numpy())
        return kept(self.folder / f"{name}.nii", image.to_filename)

    def white_rows(self, image: Path) -> Tensor:
        return torch.from_numpy(nib.load(image).get_fdata(dtype=np.float32))[self.brain.white]

    def write(self, volumes: np.ndarray, image: Path) -> None:
        """Some volumes, with their columns of the `.bval` and `.bvec`."""
        for source, target in zip(tables_of(self.image), tables_of(image), strict=True):
            np.savetxt(target, np.loadtxt(source, ndmin=2)[:, volumes], fmt="%.10g")
        whole = nib.load(self.image)
        values = whole.get_fdata(dtype=np.float32)[..., volumes]
        nib.Nifti1Image(values, whole.affine, whole.header, dtype=np.float32).to_filename(image)

    def csd(self, volumes: np.ndarray, path: Path) -> None:
        """MRtrix3's fibre ODFs of some volumes, with the whole scan's response."""
        with tempfile.TemporaryDirectory() as scratch:

            def estimate(file: Path) -> None:
                options = *self._options(self.image), "-scratch", scratch
                mrtrix("dwi2response", "tournier", self.image, file, *options)

            response, part = kept(self.folder / "response.txt", estimate), Path(scratch, "dwi.nii")
            self.write(volumes, part)
            mrtrix("dwi2fod", "csd", part, response, path, "-lmax", 8, *self._options(part))

    def _options(self, image: Path) -> tuple[object, ...]:
        bval, bvec = tables_of(image)
        return "-fslgrad", bvec, bval, "-mask", self.region("mask")

    def track(self, fod: Path, cutoff: float, path: Path) -> list[np.ndarray]:
        """iFOD2 streamlines, seeded in white matter. They are read from `path` if it exists."""
        regions = "-seed_image", self.region("white"), "-mask", self.region("mask")
        options = *regions, "-select", STREAMLINES, "-cutoff", cutoff
        kept(path, lambda file: mrtrix("tckgen", fod, file, *options))
        return list(nib.streamlines.load(path).streamlines)


@dataclass(frozen=True, eq=False)
class Case:
    """Some `volumes` of a long scan, and those of its reference, which are `left_out`."""

    scan: LongScan
    name: str
    volumes: np.ndarray
    left_out: np.ndarray

    @classmethod
    def of(cls, scan: LongScan, name: str, volumes: np.ndarray) -> "Case":
        return cls(scan, name, volumes, remaining_volumes(scan.series.table, volumes))

    @classmethod
    def drawn(cls, scan: LongScan, directions: int) -> "Case":
        return cls.of(scan, str(directions), draw_short_scan(scan.series.table, directions, 0))

    def fewer(self, directions: int) -> "Case":
        """Part of this short scan, with the same reference."""
        part = draw_short_scan(self.scan.series.table[self.volumes], directions, 0)
        return Case(self.scan, f"{directions}of{self.name}", self.volumes[part], self.left_out)

    @property
    def label(self) -> str:
        """Its participant label in the dataset of short scans."""
        return f"{self.scan.name}x{self.name}"

    def add_to(self, dataset: Path) -> None:
        image = dataset / f"sub-{self.label}" / "dwi" / f"sub-{self.label}_dwi.nii.gz"
        kept(image, lambda path: self.scan.write(self.volumes, path))
        description = {"Name": "Short scans", "BIDSVersion": "1.10.0"}
        (dataset / "dataset_description.json").write_text(json.dumps(description))

    def fod(self, source: str) -> Path:
        """MRtrix3's fibre ODFs: `csd` of the short scan, or the `reference`."""
        volumes = {"csd": self.volumes, "reference": self.left_out}[source]
        return kept(self._file(f"{source}.nii"), lambda path: self.scan.csd(volumes, path))

    def tracks(self, source: str, cutoff: float) -> list[np.ndarray]:
        return self.scan.track(self.fod(source), cutoff, self._file(f"{source}-{cutoff}.tck"))

    def reference(self) -> Reference:
        return Reference(
            fit_csa(*self._white(self.left_out)),
            self.scan.white_rows(self.fod("reference")),
            fit_tensors(*self._white(self.volumes)),
        )

    def alternatives(self) -> dict[str, Prediction]:
        """What a user could get from the short scan without a model."""
        return {
            "CSD": Prediction(fod=self.scan.white_rows(self.fod("csd"))),
            "direct fit": Prediction(fit_csa(*self._white(self.volumes), DIRECT_ORDER)),
        }

    def _white(self, volumes: np.ndarray) -> tuple[Tensor, GradientTable]:
        series = self.scan.series
        return series.signal[self.scan.brain.white][:, volumes], series.table[volumes]

    def _file(self, name: str) -> Path:
        return self.scan.folder / self.name / name


def long_scans(dataset: Path, cache: Path) -> list[LongScan]:
    images = sorted(dataset.resolve().glob("sub-*/dwi/*_dwi.nii.gz"))
    if not images:
        raise SystemExit(f"{dataset} holds no diffusion scan")
    return [LongScan(image, cache.resolve()) for image in images]


def tables_of(image: Path) -> tuple[Path, Path]:
    stem = image.name.partition(".")[0]
    return image.with_name(f"{stem}.bval"), image.with_name(f"{stem}.bvec")


def kept(path: Path, make: Callable[[Path], object]) -> Path:
    """Make a file unless it exists. It arrives whole, after any that were made beside it."""
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as scratch:
            make(Path(scratch, path.name))
            for made in sorted(Path(scratch).iterdir(), key=lambda file: file.name == path.name):
                made.replace(path.with_name(made.name))
    return path


def mrtrix(*arguments: object) -> None:
    """On one thread and with one seed, so that streamlines are the same each time."""
    command = [*map(str, arguments), "-quiet", "-nthreads", "0"]
    subprocess.run(command, check=True, env=os.environ | {"MRTRIX_RNG_SEED": "1"})
