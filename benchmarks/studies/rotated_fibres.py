"""Twenty noisy, differently placed copies of a real brain, with fibres turned in half of them.

    python -m benchmarks.studies.rotated_fibres SCAN_dwi.nii.gz DIR [app options]

The scan must have one shell. The study fails unless each measure that sees direction finds the
region, and no measure finds anything elsewhere. It resumes from DIR.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from scipy import ndimage
from scipy.spatial.transform import Rotation

from benchmarks.studies.whole_runs import detection, run_group_level, truth_on_template
from bids_odfglow.diffusion.tensor import fit_tensors, fractional_anisotropy
from bids_odfglow.geometry.harmonics import harmonics, rotate_harmonics
from bids_odfglow.io.files import write_json, write_text
from bids_odfglow.io.formats.gradients import read_table, write_table
from bids_odfglow.io.formats.images import read_header, read_image, write_image

COPIES, RADIUS_MM, TURN_DEGREES, SNR = 20, 10, 20, 20
_ORDER = 6


def make_copies(scan: Path, bids: Path, seed: int) -> None:
    """Write the cohort, with each copy's mask of the region under `derivatives`."""
    affine, stem = read_header(scan).affine, scan.name.split(".")[0]
    table = read_table(scan.with_name(f"{stem}.bval"), scan.with_name(f"{stem}.bvec"), affine)
    signal, weighted = read_image(scan), torch.from_numpy(table.weighted)
    basis = harmonics(torch.from_numpy(table.directions)[weighted], _ORDER).float()
    shell, b0 = signal[..., weighted] @ torch.linalg.pinv(basis).T, signal[..., ~weighted].mean(-1)

    # The region is the most anisotropic ball of tissue.
    tissue = shell[..., 0] > shell[..., 0].mean() * 1.5
    fa = torch.zeros_like(b0).masked_scatter(
        tissue, fractional_anisotropy(fit_tensors(signal[tissue], table))
    )
    voxels = np.moveaxis(np.indices(b0.shape), 0, -1)
    mm = voxels @ affine[:3, :3].T + affine[:3, 3]
    centre = mm.reshape(-1, 3)[ndimage.gaussian_filter(fa.numpy(), 2).argmax()]
    region = torch.from_numpy(np.linalg.norm(mm - centre, axis=-1) < RADIUS_MM)
    turn = Rotation.from_rotvec(np.full(3, TURN_DEGREES / 3**0.5), degrees=True).as_matrix()
    turned = torch.where(region[..., None], rotate_harmonics(shell, torch.from_numpy(turn)), shell)

    random, middle = np.random.default_rng(seed), mm[tissue].mean(0)
    sigma = float(b0[region].median()) / SNR
    for number in range(COPIES):
        rotation = Rotation.from_rotvec(random.normal(0, 4, 3), degrees=True).as_matrix()
        # The point x of the original lands on middle + size R (x - middle) + shift.
        source = (mm - middle - random.normal(0, 3, 3)) @ rotation / random.normal(1, 0.03) + middle
        at = np.moveaxis((source - affine[:3, 3]) @ np.linalg.inv(affine[:3, :3]).T, -1, 0)
        stack = torch.cat([region[..., None], b0[..., None], (shell, turned)[number % 2]], -1)
        moved = torch.from_numpy(
            np.stack(
                [ndimage.map_coordinates(v.numpy(), at, order=1) for v in stack.unbind(-1)], -1
            )
        )
        clean = moved[..., 1:2].repeat(1, 1, 1, len(table))
        clean[..., weighted] = (
            rotate_harmonics(moved[..., 2:], torch.from_numpy(rotation)) @ basis.T
        )
        real, imaginary = torch.from_numpy(random.standard_normal((2, *clean.shape), np.float32))
        noisy = torch.hypot(clean + sigma * real, sigma * imaginary).round()

        name = f"sub-{number:02}"
        image = write_image(bids / name / "dwi" / f"{name}_dwi.nii", noisy, affine)
        write_table(image.with_suffix(".bval"), image.with_suffix(".bvec"), table, affine)
        write_image(bids / "derivatives" / f"{name}.nii", moved[..., 0] > 0.5, affine)
    rows = (f"sub-{number:02}\t{'FM'[number % 2]}\n" for number in range(COPIES))
    write_text(bids / "participants.tsv", "participant_id\tsex\n" + "".join(rows))
    write_json(bids / "dataset_description.json", {"Name": "Copies", "BIDSVersion": "1.10.0"})


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("scan", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    arguments, options = parser.parse_known_args()
    bids, out = arguments.folder / "bids", arguments.folder / "out"
    if not (bids / "dataset_description.json").exists():
        make_copies(arguments.scan, bids, arguments.seed)
    masks = {path.stem: path for path in (bids / "derivatives").glob("*.nii")}
    results = run_group_level(bids, out, ["--permutations", "2000", *options])
    scores = detection(results, truth_on_template(out, masks))
    print(scores.round(3).to_string())
    found = (scores.drop("fa")["found_tfce"] > 0.5).all()
    raise SystemExit(not found or bool(scores.filter(like="elsewhere").any(axis=None)))


if __name__ == "__main__":
    main()
