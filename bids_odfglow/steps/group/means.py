"""Each group's mean ODF field, and the participants' spread about it."""

from pathlib import Path

import torch
from torch import Tensor

from bids_odfglow.geometry.bridges import diffusion_mean
from bids_odfglow.geometry.means import frechet_mean
from bids_odfglow.geometry.odf import ROOT_SPHERE, odf_of_root
from bids_odfglow.io.derivatives.group import GroupWriter, level_labels
from bids_odfglow.io.derivatives.names import ODF_ENCODING
from bids_odfglow.io.formats.images import read_header, read_mask
from bids_odfglow.io.formats.working_files import PointFiles, measure_files
from bids_odfglow.records.group import Contrast, GroupMean, GroupMeans
from bids_odfglow.records.template import CommonSpace

_POINTS_AT_ONCE = 2**16


def average_groups(
    measure: str,
    space: CommonSpace,
    contrast: Contrast,
    diffusion_time: float | None,
    seed: int,
    folder: Path,
    device: torch.device,
) -> GroupMeans:
    """The diffusion mean at this time or, without one, the Frechet mean.

    A continuous column has one group, `all`.
    """
    mask, levels = read_mask(space.coverage.mask), contrast.levels or ("all",)
    writer = GroupWriter(folder, mask, read_header(space.coverage.mask).affine)
    kind = (
        "Frechet mean" if diffusion_time is None else f"diffusion mean at time {diffusion_time:g}"
    )
    synthetic = " They are synthetic: a model generated them." if measure == "generated" else ""
    groups = []
    for level, label in zip(levels, level_labels(levels), strict=True):
        names = [m.name for m in contrast.members if m.value == level or not contrast.levels]
        generator = torch.Generator(device).manual_seed(seed)
        odfs, spread = _average(measure_files(space, measure, names), diffusion_time, generator)
        stem = f"group-{label}_desc-{measure}"
        common = {"Column": contrast.column, "Level": level, "Participants": len(names)}
        mean_image = writer.write(
            f"{stem}_param-odf_dwimap",
            odfs,
            Description=f"The {kind} of the group's {measure} ODFs.{synthetic}",
            OrientationEncoding=ODF_ENCODING,
            **common,
        )
        spread_image = writer.write(
            f"{stem}_param-spread_dwimap",
            spread,
            Description=f"The participants' RMS distance from the group's {kind}.",
            Units="rad",
            **common,
        )
        groups.append(GroupMean(level, mean_image, spread_image))
    return GroupMeans(measure, tuple(groups))


def _average(
    files: PointFiles, diffusion_time: float | None, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Mean ODFs (voxels, 45) and spreads (voxels,), both zero where a point is not finite."""
    voxels, participants, size = files.shape
    odfs, spread = torch.zeros(voxels, size), torch.zeros(voxels)
    width = max(_POINTS_AT_ONCE // participants, 1024)
    for start in range(0, voxels, width):
        points = files[start : start + width]
        finite = points.sum((1, 2)).isfinite().nonzero()[:, 0]
        points = points[finite].to(generator.device)
        if diffusion_time is None:
            mean = frechet_mean(ROOT_SPHERE, points)
        else:
            mean = diffusion_mean(ROOT_SPHERE, points, None, diffusion_time, generator=generator)
        distances = ROOT_SPHERE.distance(mean[:, None], points)
        odfs[start + finite] = odf_of_root(mean).cpu()
        spread[start + finite] = distances.square().mean(1).sqrt().cpu()
    return odfs, spread
