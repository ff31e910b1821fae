"""Simulated scans for the benchmarks, up to the size of the Human Connectome Project's."""

from pathlib import Path

import torch
from torch import Tensor

from bids_odfglow.diffusion.gradients import GradientTable
from bids_odfglow.diffusion.noise import with_noise
from bids_odfglow.flow.grids import row_numbers
from bids_odfglow.io.formats.gradients import write_table
from bids_odfglow.io.formats.images import write_image, write_voxels
from bids_odfglow.simulate.anatomy import participant_anatomy
from bids_odfglow.simulate.protocols import protocol_table
from bids_odfglow.simulate.signal import clean_signal
from bids_odfglow.simulate.tissue import centred_grid, draw_tissue

HCP_SHAPE = (145, 174, 145)


def brain_signal(protocol: str, voxels: int, seed: int = 81) -> tuple[Tensor, GradientTable]:
    """Noisy signal (voxels, volumes) from all over a brain."""
    tissue, table = (
        draw_tissue(participant_anatomy(seed), *centred_grid(5.0)),
        protocol_table(protocol),
    )
    random = torch.Generator().manual_seed(seed)
    clean = clean_signal(tissue, table)[tissue.brain[tissue.head]]
    chosen = clean[torch.randint(len(clean), (voxels,), generator=random)]
    return 1000 * with_noise(chosen, 25, random), table


def write_hcp_participant(root: Path, ending: str = ".nii.gz", seed: int = 82) -> Path:
    """One participant in HCP's layout and size, masked as HCP's are. Returns their folder.

    The anatomy is drawn at 2.5 mm and doubled; the noise is each voxel's own.
    """
    tissue = draw_tissue(participant_anatomy(seed), *centred_grid(2.5, (73, 87, 73)))
    table, (_, affine) = protocol_table("hcp"), centred_grid(1.25, HCP_SHAPE)
    rows = row_numbers(tissue.head).where(tissue.brain, -1)
    for axis, size in enumerate(HCP_SHAPE):
        rows = rows.repeat_interleave(2, axis).narrow(axis, 0, size)
    mask = (rows >= 0).contiguous()
    clean, random = clean_signal(tissue, table), torch.Generator().manual_seed(seed)
    signal = torch.empty(len(table), int(mask.sum()))
    for volume, values in zip(signal, clean.T, strict=True):
        volume.copy_(1000 * with_noise(values[rows[mask]], 25, random))
    folder = root / "900001" / "T1w" / "Diffusion"
    write_voxels(folder / f"data{ending}", signal.T, mask, affine)
    write_image(folder / f"nodif_brain_mask{ending}", mask, affine)
    write_table(folder / "bvals", folder / "bvecs", table, affine)
    return folder
