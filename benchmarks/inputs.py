"""Finding scans and masking the brain, beside pybids's default index and DIPY's median Otsu."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
from bids import BIDSLayout
from dipy.segment.mask import median_otsu

from benchmarks.harness import Row, measure
from bids_odfglow.diffusion.mask import brain_mask
from bids_odfglow.diffusion.noise import with_noise
from bids_odfglow.diffusion.series import Series
from bids_odfglow.io.bids.dataset import open_dataset
from bids_odfglow.io.files import write_json
from bids_odfglow.io.formats.gradients import write_table
from bids_odfglow.io.formats.images import write_image
from bids_odfglow.settings import Settings
from bids_odfglow.simulate.anatomy import participant_anatomy
from bids_odfglow.simulate.protocols import protocol_table
from bids_odfglow.simulate.signal import clean_signal
from bids_odfglow.simulate.tissue import centred_grid, draw_tissue


def run(long: bool) -> Iterator[Row]:
    yield _finding(1000 if long else 100)
    yield _masking(2.0 if long else 3.0)


def _finding(participants: int) -> Row:
    table, (_, affine) = protocol_table("single", seed=0), centred_grid(8.0)
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_json(root / "dataset_description.json", {"Name": "many", "BIDSVersion": "1.10.0"})
        for number in range(participants):
            stem = root / f"sub-{number}" / "dwi" / f"sub-{number}_dwi"
            write_image(stem.with_suffix(".nii.gz"), torch.ones(2, 2, 2, len(table)), affine)
            write_table(stem.with_suffix(".bval"), stem.with_suffix(".bvec"), table, affine)
            write_json(stem.with_suffix(".json"), {"PhaseEncodingDirection": "j"})

        def ours() -> set[str]:
            dataset = open_dataset(Settings(bids_dir=root, output_dir=root, level="participant"))
            return {str(dataset.scans(label)[0].runs[0].image) for label in dataset.participants}

        found = measure(ours)
        peer = measure(lambda: BIDSLayout(root).get("file", suffix="dwi", extension=".nii.gz"))
    return Row(
        f"Finding the scans of {participants} participants",
        "pybids with its default index",
        found.seconds,
        peer.seconds,
        None,
        found.peak_gib,
        agrees=found.value == set(peer.value),
        note="Ours also reads every header and gradient table.",
    )


def _masking(voxel_mm: float) -> Row:
    shape, affine = centred_grid(voxel_mm)
    tissue = draw_tissue(participant_anatomy(21), shape, affine, torch.device("cpu"))
    table = protocol_table("short", seed=0)
    clean = tissue.image(clean_signal(tissue, table))
    series = Series(with_noise(clean, 20, torch.Generator().manual_seed(0)), affine, table)
    ours = measure(lambda: brain_mask(series), repeats=2)
    peer = measure(lambda: median_otsu(series.signal[..., table.b0].mean(-1).numpy())[1])
    dice, peer_dice = (
        float(2 * (mask & tissue.brain).sum() / (mask.sum() + tissue.brain.sum()))
        for mask in (ours.value, torch.from_numpy(peer.value))
    )
    return Row(
        f"Brain mask at {voxel_mm:g} mm",
        "DIPY median_otsu",
        ours.seconds,
        peer.seconds,
        2.0,
        ours.peak_gib,
        agrees=dice > 0.95,
        note=f"Dice with the phantom's brain: {dice:.3f}, and DIPY's {peer_dice:.3f}.",
    )
