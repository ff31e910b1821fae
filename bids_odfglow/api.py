"""bids-odfglow without BIDS: fit, train, generate and test on arrays.

Images are NumPy arrays (x, y, z, ...) on the grid that an affine places in the scanner. Tensors
are xx xy xz yy yz zz in mm^2/s, ODFs are MRtrix3 harmonics, and both are in scanner axes.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from bids_odfglow.diffusion.accuracy import white_matter
from bids_odfglow.diffusion.csd import fit_csd
from bids_odfglow.diffusion.gradients import Indices
from bids_odfglow.diffusion.mask import brain_mask, has_signal
from bids_odfglow.diffusion.novelty import Novelty
from bids_odfglow.diffusion.pairs import fit_pair
from bids_odfglow.diffusion.series import Series
from bids_odfglow.diffusion.short_scan import draw_short_scan, remaining_volumes
from bids_odfglow.diffusion.storage import voxel_hash
from bids_odfglow.diffusion.tensor import fit_tensors, fractional_anisotropy
from bids_odfglow.errors import DataError
from bids_odfglow.flow.inputs import ModelInput
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.pairs import MeasuredScan
from bids_odfglow.geometry.manifold import Manifold
from bids_odfglow.io.derivatives.generated import GENERATED_MAPS
from bids_odfglow.io.formats.gradients import read_table
from bids_odfglow.io.formats.images import read_header, read_image
from bids_odfglow.io.formats.models import PRETRAINED, ModelCard, load_model, save_model
from bids_odfglow.models.prediction import check_plausible, nearest_learned, predict, wanted_of
from bids_odfglow.models.recipe import Recipe, finish_learning, start_learning
from bids_odfglow.settings import ModelInputKind, Preset
from bids_odfglow.stats.design import make_design, relabel
from bids_odfglow.stats.permutation import permutation_test

Image = NDArray[np.float32]
FileName = str | PathLike[str]

_PREDICTION_FIELDS = {
    "odf": "odfs",
    "fod": "fods",
    "uncertainty": "radius",
    "likelihood": "log_likelihood",
}


def read_scan(image: FileName, bval: FileName, bvec: FileName, b0_threshold: float = 50) -> Series:
    """An already corrected scan, with its tables in the BIDS (FSL) convention."""
    header = read_header(Path(image))
    table = read_table(Path(bval), Path(bvec), header.affine, b0_threshold)
    return Series(read_image(Path(image)), header.affine, table)


@dataclass(frozen=True, eq=False)
class Fit:
    """A scan's maps. A short scan has no reference, and its short tensors are its whole ones."""

    scan: Series
    mask: NDArray[np.bool_]
    tensors: Image
    fa: Image
    short_tensors: Image
    short_volumes: Indices
    reference: Image | None

    @property
    def reference_volumes(self) -> Indices:
        """Those that the short scan left out. A short scan has none."""
        rest = remaining_volumes(self.scan.table, self.short_volumes)
        return rest[:0] if self.reference is None else rest

    @cached_property
    def reference_fods(self) -> Image | None:
        """Their fibre ODFs (x, y, z, 45) by CSD, which are fitted when first asked for."""
        if self.reference is None:
            return None
        mask, rest = torch.from_numpy(self.mask), self.reference_volumes
        return _image(fit_csd(self.scan.signal[mask][:, rest], self.scan.table[rest]), mask)


def fit(
    scan: Series, mask: ArrayLike | None = None, *, dti_directions: int | None = None, seed: int = 0
) -> Fit:
    """Tensors and FA and, for a long scan, a short scan's tensors and the rest's ODFs."""
    table = scan.table
    if scan.signal.shape[3:] != (len(table),):
        raise DataError(
            f"the image's shape {tuple(scan.signal.shape)} does not fit {len(table)} volumes"
        )
    brain = brain_mask(scan) if mask is None else _mask(mask, scan.signal) & has_signal(scan)
    if not brain.any():
        raise DataError("the scan has no signal inside the mask")
    signal = scan.signal[brain]
    tensors = fit_tensors(signal, table)
    whole = brain.numpy(), _image(tensors, brain), _image(fractional_anisotropy(tensors), brain)
    if not table.is_long:
        return Fit(scan, *whole, whole[1], np.arange(len(table)), None)
    short = draw_short_scan(table, dti_directions, seed)
    pair = fit_pair(signal, table, short, "rest")
    return Fit(scan, *whole, _image(pair.tensors, brain), short, _image(pair.reference, brain))


@dataclass(frozen=True, eq=False)
class Prediction:
    odfs: Image
    radius: Image
    """The distance in radians within which 90% of plausible ODFs lie."""
    log_likelihood: Image
    novelty: Novelty
    gfa: Image
    fods: Image | None = None
    """Fibre ODFs (x, y, z, 45). This and the rest are None if the model predicts no fibres."""
    density: Image | None = None
    peaks: Image | None = None
    """(x, y, z, 9), as `sh2peaks` writes them."""
    peak_probability: Image | None = None
    """(x, y, z, 3)."""
    peak_cone: Image | None = None
    """(x, y, z, 3), in degrees."""


@dataclass(frozen=True, eq=False)
class Model:
    network: OdfGlow
    card: ModelCard

    @classmethod
    def load(cls, path: FileName = PRETRAINED, device: str = "cpu") -> Self:
        return cls(*load_model(Path(path), device))

    def save(self, path: FileName) -> None:
        save_model(Path(path), self.network, self.card)

    def generate(self, tensors: ArrayLike, mask: ArrayLike, affine: ArrayLike) -> Prediction:
        """Synthetic ODFs from tensors (x, y, z, 6)."""
        field = torch.from_numpy(np.array(tensors, np.float32, order="C"))
        affine = np.asarray(affine, np.float64)
        if field.shape[3:] != (6,):
            raise DataError(f"tensors must have the shape (x, y, z, 6), not {tuple(field.shape)}")
        brain = _mask(mask, field) & field.isfinite().all(-1) & field.any(-1)
        rows = field[brain]
        check_plausible(rows)
        return self._predict(ModelInput(rows, brain, affine, wanted=nearest_learned(self.card)))

    def generate_from_signal(self, fit: Fit) -> Prediction:
        """The same from all that a fit's short scan measured, which is the more accurate."""
        scan, mask, short = fit.scan, torch.from_numpy(fit.mask), fit.short_volumes
        wanted = wanted_of(self.card, scan.table, short, fit.reference_volumes)
        signal = scan.signal[..., short][mask].to(self.network.radius_factor)
        return self._predict(
            ModelInput.of_signal(signal, scan.table[short], mask, scan.affine, wanted)
        )

    def _predict(self, scan: ModelInput) -> Prediction:
        predicted = predict(self.network, self.card, scan)
        images = {
            _PREDICTION_FIELDS.get(name, name): _image(values, scan.mask)
            for name, kind in GENERATED_MAPS.items()
            if (values := kind.values(predicted.generation)) is not None
        }
        return Prediction(novelty=predicted.novelty, **images)


def train(
    fits: Sequence[Fit],
    *,
    start: FileName | None = PRETRAINED,
    preset: Preset = "default",
    model_input: ModelInputKind = "signal",
    steps: int | None = None,
    seed: int = 0,
    device: str = "cpu",
) -> Model:
    """Fine-tune `start` on long scans or, if it is None, train the preset from nothing."""
    if not fits or any(each.reference is None for each in fits):
        raise DataError("training needs scans of 45 directions or more, and only such scans")
    if preset != "default" and start == PRETRAINED:
        start = None

    def read(number: int) -> MeasuredScan:
        each, mask = fits[number], torch.from_numpy(fits[number].mask)
        return MeasuredScan(
            each.scan.signal[mask].to(device),
            each.scan.table,
            mask,
            each.scan.affine,
            each.short_volumes,
            white_matter(mask, torch.as_tensor(each.fa)[mask]),
            lambda: torch.as_tensor(each.reference_fods)[mask],
        )

    recipe = Recipe(
        preset, None if start is None else Path(start), steps, "rest", seed, model_input
    )
    voxels = sum(int(each.mask.sum()) for each in fits)
    learner = start_learning(recipe, read, len(fits), voxels, torch.device(device))
    learner.trainer.run()
    scans = [
        ((voxel_hash(each.scan),), each.scan.table, each.short_volumes.tolist()) for each in fits
    ]
    return Model(learner.model, finish_learning(learner, recipe, scans))


@dataclass(frozen=True, eq=False)
class Comparison:
    """One value a voxel."""

    z: Image
    effect: Image
    p: Image
    pfdr: Image
    pfwe: Image


def compare(
    points: ArrayLike,
    tested: ArrayLike,
    manifold: Manifold | None = None,
    *,
    covariates: Mapping[str, ArrayLike] | None = None,
    families: Sequence[Hashable] | None = None,
    kinds: Sequence[Hashable] | None = None,
    permutations: int = 10_000,
    seed: int = 0,
    device: str = "cpu",
) -> Comparison:
    """Test points (participants, voxels[, size]) in one space against two groups or a number."""
    values, variable = torch.as_tensor(np.atleast_3d(np.asarray(points))), np.asarray(tested)
    if values.ndim != 3 or variable.shape != (len(values),):
        raise DataError(
            "points must be (participants, voxels[, size]), with one value to test each"
        )
    if variable.dtype.kind not in "biuf":
        levels, variable = np.unique(variable, return_inverse=True)
        if len(levels) != 2:
            raise DataError(f"there must be two groups, not {', '.join(map(str, levels))}")
    design = make_design(variable, covariates, families=families, kinds=kinds)
    outcome = permutation_test(
        values.transpose(0, 1),
        relabel(design, permutations, seed),
        manifold,
        device=torch.device(device),
    )
    maps = outcome.z[0], outcome.effect, outcome.p[0], outcome.pfdr(), outcome.pfwe()
    return Comparison(*(each.numpy() for each in maps))


def _mask(mask: ArrayLike, image: Tensor) -> Tensor:
    brain = torch.from_numpy(np.ascontiguousarray(np.asarray(mask) > 0))
    if brain.shape != image.shape[:3] or not brain.any():
        raise DataError(f"the mask must have the shape {tuple(image.shape[:3])}, and not be empty")
    return brain


def _image(rows: Tensor, mask: Tensor) -> Image:
    image = np.zeros((*mask.shape, *rows.shape[1:]), np.float32)
    image[mask.numpy()] = rows.cpu().numpy()
    return image
