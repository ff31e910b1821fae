"""CSD, multi-tissue CSD and peaks beside MRtrix3's, each from one uncompressed file to another."""

import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import nibabel as nib
import numpy as np
import torch
from torch import Tensor

from benchmarks.harness import Measurement, Row, measure
from benchmarks.scans import brain_signal
from bids_odfglow.diffusion.accuracy import angular_correlation
from bids_odfglow.diffusion.csd import fit_csd, is_multi_tissue
from bids_odfglow.diffusion.peaks import as_sh2peaks, find_peaks, nearest_degrees, peak_confidence
from bids_odfglow.diffusion.response import estimate_responses

HCP_VOXELS = 850_000
DRAWS = 16


def run(long: bool) -> Iterator[Row]:
    scale = 10 if long else 1
    yield csd("short", 30_000 * scale)
    yield csd("single", 30_000 * scale)
    yield csd("multishell", 5000 * scale)
    yield csd("hcp", 5000 * scale)
    signal, table = brain_signal("single", 20_000 * scale)
    fods = fit_csd(signal, table)
    yield peaks(fods)
    yield confidence(fods)


def csd(protocol: str, voxels: int) -> Row:
    """Both are given our responses, so that they solve the same problem."""
    signal, table = brain_signal(protocol, voxels)
    responses = estimate_responses(signal, table)
    texts = {name: response.coefficients for name, response in vars(responses).items()}
    texts["table"] = np.column_stack([table.directions, table.bvals])
    if is_multi_tissue(table):
        work, peer = "Multi-tissue CSD", "dwi2fod msmt_csd"
        arguments = "in.nii white theirs.nii grey grey.nii fluid fluid.nii -grad table"
    else:
        work, peer = "CSD", "dwi2fod csd"
        arguments, texts["white"] = (
            "in.nii white theirs.nii -lmax 8 -grad table",
            texts["white"][1:],
        )
    ours, theirs = side_by_side(
        signal, lambda rows: fit_csd(rows, table, responses), f"{peer} {arguments}", texts
    )
    fibres = theirs.value[:, 0] > 0.1
    acc = float(angular_correlation(ours.value, theirs.value)[fibres].mean())
    density = float((ours.value - theirs.value)[:, 0].norm() / theirs.value[:, 0].norm())
    note = f"ACC with theirs {acc:.4f}; densities differ by {density:.1%}"
    work, agrees = f"{work}, {voxels:,} x {len(table)}", acc > 0.99 and density < 0.03
    return Row(work, peer, ours.seconds, theirs.seconds, 3, ours.peak_gib, agrees, note)


def peaks(fods: Tensor) -> Row:
    ours, theirs = side_by_side(
        fods, lambda rows: as_sh2peaks(find_peaks(rows, share=0)), "sh2peaks in.nii theirs.nii", {}
    )
    found, expected = (each.value.nan_to_num().view(-1, 3, 3) for each in (ours, theirs))
    heights = expected.norm(dim=-1)
    same = float(
        (nearest_degrees(expected, found) < 1)[heights > heights[:, :1] / 3].float().mean()
    )
    note = f"{same:.1%} of their peaks above a third of the highest are within a degree of ours"
    work = f"Three peaks, {len(fods):,} voxels"
    return Row(work, "sh2peaks", ours.seconds, theirs.seconds, 10, ours.peak_gib, same > 0.98, note)


def confidence(fods: Tensor) -> Row:
    """Each draw is the ODF itself, so the quick search should confirm the thorough one."""
    fods = fods[torch.arange(HCP_VOXELS) % len(fods)]
    found = find_peaks(fods)
    ours = measure(lambda: peak_confidence(found, [fods] * DRAWS))
    confirmed = float(ours.value.probability[found.any(-1)].mean())
    work, note = f"Peak confidence, {HCP_VOXELS:,} x {DRAWS} draws", f"{confirmed:.1%} confirmed"
    return Row(work, "its budget", ours.seconds, 15, 1, ours.peak_gib, confirmed > 0.95, note)


def side_by_side(
    rows: Tensor, function: Callable[[Tensor], Tensor], command: str, texts: dict[str, np.ndarray]
) -> tuple[Measurement, Measurement]:
    """Our function and their command, which reads `in.nii` and `texts` and writes `theirs.nii`."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write(folder / "in.nii", rows)
        for file, values in texts.items():
            np.savetxt(folder / file, values)
        line = [*command.split(), "-quiet", "-force", "-nthreads", str(torch.get_num_threads())]
        ours = measure(lambda: _write(folder / "ours.nii", function(_read(folder / "in.nii"))), 2)
        theirs = measure(lambda: subprocess.run(line, cwd=folder, check=True))
        return (
            Measurement(ours.seconds, ours.peak_gib, _read(folder / "ours.nii")),
            Measurement(theirs.seconds, theirs.peak_gib, _read(folder / "theirs.nii")),
        )


def _write(path: Path, rows: Tensor) -> None:
    nib.Nifti1Image(rows.unflatten(0, (-1, 10, 10)).numpy(), np.eye(4)).to_filename(path)


def _read(path: Path) -> Tensor:
    return torch.from_numpy(nib.load(path, mmap=False).get_fdata(dtype=np.float32)).flatten(0, 2)
