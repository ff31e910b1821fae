"""How near predicted ODFs come to reference ODFs, and the measures of one ODF."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from bids_odfglow.diffusion.peaks import MATCH_DEGREES, find_peaks, nearest_degrees
from bids_odfglow.geometry.odf import UNIFORM_COEFFICIENT, sample

WHITE_MATTER_FA = 0.25


def white_matter(mask: Tensor, fa: Tensor) -> Tensor:
    """Which rows (voxels,) lie in the once-eroded mask and have FA above 0.25."""
    from scipy.ndimage import binary_erosion, generate_binary_structure

    # A slab of one or two slices would erode to nothing across its thickness.
    reach = tuple(slice(None) if size > 2 else slice(1, 2) for size in mask.shape)
    eroded = binary_erosion(mask.cpu().numpy(), generate_binary_structure(3, 1)[reach])
    return torch.from_numpy(eroded).to(mask)[mask] & (fa > WHITE_MATTER_FA)


def paper_error(first: Tensor, second: Tensor) -> Tensor:
    """The summed squared difference of the 362 probabilities, from amplitudes (voxels, 181)."""
    return (first.square() - second.square()).square().sum(-1) / 2


def angular_correlation(first: Tensor, second: Tensor) -> Tensor:
    """The cosine between ODFs' harmonics above order 0 (Anderson 2005); NaN for a uniform one."""
    count = max(first.shape[-1], second.shape[-1])
    u, v = (pad(odf, (0, count - odf.shape[-1]))[..., 1:] for odf in (first, second))
    cosine: Tensor = (u * v).sum(-1) / (u.norm(dim=-1) * v.norm(dim=-1))
    return cosine


def generalized_fa(odfs: Tensor) -> Tensor:
    """An ODF's standard deviation over its root mean square (Tuch 2004); 0 for a zero ODF."""
    size: Tensor = odfs.norm(dim=-1).clamp_min(torch.finfo(odfs.dtype).tiny)
    anisotropic: Tensor = odfs[..., 1:].norm(dim=-1)
    return anisotropic / size


def less_minimum(odfs: Tensor) -> Tensor:
    """Diffusion ODFs (voxels, count) without the floor that their lobes stand on."""
    lowered = odfs.clone()
    lowered[:, 0] -= sample(odfs).amin(-1).clamp_min(0) / UNIFORM_COEFFICIENT
    return lowered


def peaks(odfs: Tensor) -> Tensor:
    """The peaks of diffusion ODFs: those that reach half of the ODF's range, as in DIPY."""
    return find_peaks(less_minimum(odfs), share=0.5)


def crossing_errors(predicted: Tensor, reference: Tensor) -> tuple[Tensor, Tensor]:
    """Errors of peaks (voxels, 3, 3) in the voxels where the reference has several.

    The first is the absolute difference in their number. The second is the mean angle, in degrees,
    from each reference peak to the nearest predicted one, and NaN where none is predicted.
    """
    crossing = reference[:, 1].any(-1)
    predicted, reference = predicted[crossing], reference[crossing]
    found, true = predicted.any(-1), reference.any(-1)
    mean_angle = (nearest_degrees(reference, predicted) * true).sum(-1) / true.sum(-1)
    return (found.sum(-1) - true.sum(-1)).abs().float(), mean_angle.where(found[:, 0], torch.nan)


@dataclass(frozen=True)
class CrossingDetection:
    """How second and third peaks fare. A match is any peak of the other ODF within 20 degrees."""

    recall: float
    """The share of the reference's that were found; NaN if it has none."""
    precision: float
    """The share of the predicted ones that are true; NaN if there are none."""

    @property
    def f1(self) -> float:
        if self.recall == 0 or self.precision == 0:
            return 0.0
        return 2 * self.recall * self.precision / (self.recall + self.precision)


def crossing_detection(predicted: Tensor, reference: Tensor) -> CrossingDetection:
    """Over all voxels together, from the peaks (voxels, 3, 3) that `find_peaks` gives."""

    def matched(these: Tensor, others: Tensor) -> float:
        matches = nearest_degrees(these, others)[:, 1:] <= MATCH_DEGREES
        return matches[these[:, 1:].any(-1)].float().mean().item()

    return CrossingDetection(matched(reference, predicted), matched(predicted, reference))
