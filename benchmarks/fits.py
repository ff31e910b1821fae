"""Tensor, SHORE and CSA fits beside DIPY's, and the tensor fit file to file beside MRtrix3's."""

import subprocess
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from dipy.core.gradients import gradient_table
from dipy.core.sphere import Sphere
from dipy.reconst.dti import TensorModel
from dipy.reconst.shm import CsaOdfModel
from dipy.reconst.shore import ShoreModel

from benchmarks.harness import Row, measure
from benchmarks.scans import brain_signal, write_hcp_participant
from bids_odfglow.diffusion.odf import fit_csa, fit_shore
from bids_odfglow.diffusion.tensor import fit_tensors, fractional_anisotropy
from bids_odfglow.geometry.odf import odf_directions, sample
from bids_odfglow.io.gradients import read_table
from bids_odfglow.io.images import read_header, read_mask, read_voxels, write_voxels

SPHERE = Sphere(xyz=odf_directions().numpy())


def run(long: bool) -> Iterator[Row]:
    warnings.simplefilter("ignore", PendingDeprecationWarning)
    yield tensors("single", 15_000)
    yield tensors("single", 200_000)
    yield tensors("hcp", 800_000)
    yield shore("multishell", 200_000)
    yield shore("hcp", 800_000)
    yield csa(200_000)
    for ending in (".nii.gz", ".nii") if long else (".nii.gz",):
        yield file_to_file(ending)


def tensors(protocol: str, voxels: int, peer_voxels: int = 15_000) -> Row:
    signal, table = brain_signal(protocol, voxels)
    model = TensorModel(gradient_table(table.bvals, bvecs=table.directions))
    ours = measure(lambda: fractional_anisotropy(fit_tensors(signal, table)), repeats=3)
    peer = measure(lambda: model.fit(signal[:peer_voxels].numpy()).fa, repeats=2)
    agrees = np.allclose(ours.value[:peer_voxels], peer.value, atol=1e-3)
    work, scaled = f"Tensors and FA, {voxels:,} x {len(table)}", peer.seconds * voxels / peer_voxels
    return Row(work, "DIPY", ours.seconds, scaled, 20, ours.peak_gib, agrees)


def shore(protocol: str, voxels: int, peer_voxels: int = 1500) -> Row:
    signal, table = brain_signal(protocol, voxels)
    model = ShoreModel(gradient_table(table.bvals, bvecs=table.directions))
    ours = measure(lambda: fit_shore(signal, table), repeats=3)
    # DIPY's fit and its harmonics, which is what ours returns.
    peer = measure(lambda: model.fit(signal[:peer_voxels].numpy()).odf_sh())
    theirs = model.fit(signal[:50].numpy()).odf(SPHERE) / peer.value[:50, :1] / np.sqrt(4 * np.pi)
    agrees = np.allclose(sample(ours.value[:50]), theirs, atol=1e-4)
    work, scaled = f"SHORE, {voxels:,} x {len(table)}", peer.seconds * voxels / peer_voxels
    return Row(work, "DIPY", ours.seconds, scaled, 300, ours.peak_gib, agrees)


def csa(voxels: int, peer_voxels: int = 50_000) -> Row:
    signal, table = brain_signal("single", voxels)
    model = CsaOdfModel(gradient_table(table.bvals, bvecs=table.directions), 6, smooth=0.006)
    ours = measure(lambda: fit_csa(signal, table), repeats=3)
    peer = measure(lambda: model.fit(signal[:peer_voxels].numpy()), repeats=3)
    agrees = np.allclose(sample(ours.value[:50]), peer.value[:50].odf(SPHERE), atol=1e-4)
    work, scaled = f"CSA, {voxels:,} x {len(table)}", peer.seconds * voxels / peer_voxels
    note = "DIPY's fit is already one matrix product"
    return Row(work, "DIPY", ours.seconds, scaled, 20, ours.peak_gib, agrees, note)


def file_to_file(ending: str) -> Row:
    with tempfile.TemporaryDirectory() as root:
        folder = write_hcp_participant(Path(root), ending)
        data, mask_file = folder / f"data{ending}", folder / f"nodif_brain_mask{ending}"

        def fit() -> torch.Tensor:
            mask, affine = read_mask(mask_file), read_header(data).affine
            table = read_table(folder / "bvals", folder / "bvecs", affine)
            fitted = fit_tensors(read_voxels(data, mask), table)
            write_voxels(folder / f"ours{ending}", fitted, mask, affine)
            write_voxels(folder / f"fa{ending}", fractional_anisotropy(fitted), mask, affine)
            return fitted

        ours = measure(fit)
        command = (
            f"dwi2tensor {data.name} theirs{ending} -fslgrad bvecs bvals -mask {mask_file.name} "
            f"-ols -iter 1 -quiet -nthreads {torch.get_num_threads()}"
        )
        peer = measure(lambda: subprocess.run(command.split(), cwd=folder, check=True))
        theirs = read_voxels(folder / f"theirs{ending}", read_mask(mask_file))[
            :, [0, 3, 4, 1, 5, 2]
        ]
    agrees = bool((ours.value - theirs).abs().amax(-1).median() < 1e-6)
    work = f"Tensors at HCP size, {ending} to {ending}"
    return Row(work, "dwi2tensor", ours.seconds, peer.seconds, 2, ours.peak_gib, agrees)
