"""One participant of HCP size: file to file beside MRtrix3, by the commands, and by the API."""

import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from dipy.core.gradients import gradient_table
from dipy.reconst.dti import TensorModel
from torch import Tensor

from benchmarks.harness import Row, budget, measure
from benchmarks.scans import write_hcp_participant
from bids_odfglow import api
from bids_odfglow.diffusion.tensor import fit_tensors, fractional_anisotropy, principal_directions
from bids_odfglow.geometry.matrices import unpack
from bids_odfglow.io.formats.gradients import read_table
from bids_odfglow.io.formats.images import read_header, read_mask, read_voxels, write_voxels
from bids_odfglow.io.formats.tensor_layouts import read_tensors


def run(long: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        hcp, out = Path(name, "hcp"), Path(name, "out")
        folder = write_hcp_participant(hcp)
        command = ["bids-odfglow", hcp, out, "participant", "--input-type", "hcpya"]
        yield budget("From a corrected HCP-size scan to its report", command, 240, 8)
        (tensors,) = out.glob("sub-*/dwi/*diffusivity_desc-short_dwimap.nii.gz")
        command = ["odfglow", "generate", tensors, out / "odf.nii.gz", "--layout", "odfglow"]
        yield budget("odfglow generate at HCP size", command, 60, 4)
        yield file_to_file(folder, ".nii.gz")
        yield from through_the_api(folder)
        if long:
            yield file_to_file(write_hcp_participant(Path(name, "plain"), ".nii"), ".nii")


def file_to_file(folder: Path, ending: str) -> Row:
    """dwi2tensor makes its fastest fit, an ordinary one, which `-iter 1` would only repeat.

    That has the principal directions of our weighted fit. DIPY's has the eigenvalues too.
    """
    data, mask_file = folder / f"data{ending}", folder / f"nodif_brain_mask{ending}"

    def fit() -> Tensor:
        mask, affine = read_mask(mask_file), read_header(data).affine
        table = read_table(folder / "bvals", folder / "bvecs", affine)
        fitted = fit_tensors(read_voxels(data, mask), table)
        write_voxels(folder / f"ours{ending}", fitted, mask, affine)
        write_voxels(folder / f"fa{ending}", fractional_anisotropy(fitted), mask, affine)
        return fitted

    ours = measure(fit, repeats=2)
    command = (
        f"dwi2tensor {data.name} theirs{ending} -fslgrad bvecs bvals -mask {mask_file.name} "
        f"-ols -iter 0 -quiet -force -nthreads {torch.get_num_threads()}"
    )
    peer = measure(lambda: subprocess.run(command.split(), cwd=folder, check=True), repeats=2)
    theirs = read_tensors(folder / f"theirs{ending}", "mrtrix3")[0]
    fibres = fractional_anisotropy(ours.value) > 0.4
    cosines = (principal_directions(ours.value[fibres]) * principal_directions(theirs[fibres])).sum(
        1
    )
    angle = float(cosines.abs().median().acos().rad2deg())
    table = read_table(folder / "bvals", folder / "bvecs", read_header(data).affine)
    model = TensorModel(gradient_table(table.bvals, bvecs=table.directions))
    expected = model.fit(read_voxels(data, read_mask(mask_file))[::500].numpy()).quadratic_form
    agrees = angle < 3 and np.allclose(unpack(ours.value[::500]), expected, atol=1e-7)
    work = f"Tensors at HCP size, {ending} to {ending}"
    note = f"the fibres' directions differ by a median of {angle:.1f} degrees"
    return Row(work, "dwi2tensor", ours.seconds, peer.seconds, 2, ours.peak_gib, agrees, note)


def through_the_api(folder: Path) -> Iterator[Row]:
    def fit() -> api.Fit:
        scan = api.read_scan(folder / "data.nii.gz", folder / "bvals", folder / "bvecs")
        return api.fit(scan, read_mask(folder / "nodif_brain_mask.nii.gz"))

    fitted = measure(fit)
    whole, short = fitted.value, fitted.value.short_volumes
    scan = replace(whole.scan, signal=whole.scan.signal[..., short], table=whole.scan.table[short])
    # Only the short scan stays in memory, as for a user who has no other.
    alone, fitted = api.fit(scan, whole.mask), replace(fitted, value=None)
    del whole
    made = measure(lambda: api.Model.load().generate_from_signal(alone))
    seconds, peak = fitted.seconds + made.seconds, max(fitted.peak_gib, made.peak_gib)
    work = "The API's read_scan, fit and generate at HCP size"
    yield Row(work, "its budget", seconds, 240, 1, peak, most_gib=8)
    work = "The API's generate_from_signal at HCP size"
    yield Row(work, "its budget", made.seconds, 60, 1, made.peak_gib, most_gib=4)
