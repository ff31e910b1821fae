"""Rows of voxels through MRtrix3's programs."""

import subprocess

import nibabel as nib
import numpy as np
import torch


def mrtrix(folder, command):
    subprocess.run([*command.split(), "-quiet", "-nthreads", "0"], cwd=folder, check=True)


def write_rows(path, rows):
    nib.Nifti1Image(rows[:, None, None].numpy(), np.eye(4)).to_filename(path)


def read_rows(path):
    return torch.from_numpy(nib.load(path).get_fdata(dtype=np.float32)[:, 0, 0].copy())
