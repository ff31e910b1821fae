"""The texture experiment of Zhen et al. (figure 4): pictures from their local colour covariances.

    python -m workflows.textures.textures PICTURES OUT

A tenth of the pictures are held out. OUT/textures.png shows, for some of them, a draw from the
learned-chart baseline, a draw from the manifold GLOW, and the truth. OUT/scores.tsv compares them.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.functional import avg_pool2d

from bids_odfglow.errors import InputError, OdfGlowError
from bids_odfglow.flow.examples import Example
from bids_odfglow.flow.glow import TwoStreamGlow
from bids_odfglow.flow.grids import Sites
from bids_odfglow.flow.presets import Architecture, Schedule
from bids_odfglow.flow.training import Trainer
from bids_odfglow.geometry.flat import PositiveReals
from bids_odfglow.geometry.matrices import pack
from bids_odfglow.geometry.spd import SPD
from bids_odfglow.io.formats.tables import write_tsv
from workflows.textures.learned_chart import SIZE, STREAM, LearnedChartFlow

COVARIANCES, COLOURS = SPD(3, "cholesky"), PositiveReals(3)

_LONGEST_SIDE = 192
_SHOWN = 8
_NOISE_VARIANCE = 1e-4
_DARKEST = 8


def read_pictures(folder: Path) -> list[Tensor]:
    """Square pictures (side, side, 3), with values above 0 and up to 1."""
    pictures = []
    for path in sorted(folder.rglob("[!.]*")):
        if Image.registered_extensions().get(path.suffix.lower()) not in Image.OPEN:
            continue
        try:
            with Image.open(path) as image:
                side = max(SIZE, min(*image.size, _LONGEST_SIDE))
                pixels = np.array(ImageOps.fit(image.convert("RGB"), (side, side)), np.float32)
        except OSError as error:
            raise InputError(path, "is not a whole picture") from error
        pictures.append((torch.from_numpy(pixels) + _DARKEST) / (255 + _DARKEST))
    if len(pictures) < 3:
        raise InputError(folder, f"holds {len(pictures)} pictures, and at least 3 are needed")
    return pictures


def local_covariances(pictures: Tensor) -> Tensor:
    """Packed covariances (..., 6) of the colours in each pixel's 3 x 3 neighbourhood."""

    def local_mean(values: Tensor) -> Tensor:
        return avg_pool2d(values.movedim(-1, -3), 3, 1, 1, count_include_pad=False).movedim(-3, -1)

    def outer(colours: Tensor) -> Tensor:
        return pack(colours[..., :, None] * colours[..., None, :])

    floor = _NOISE_VARIANCE * pack(torch.eye(3)).to(pictures)
    return local_mean(outer(pictures)) - outer(local_mean(pictures)) + floor


def example(picture: Tensor) -> Example:
    mask = picture.new_ones(picture.shape[:2], dtype=torch.bool)
    return Example(local_covariances(picture).flatten(0, 1), picture.flatten(0, 1), mask)


def scores(method: str, made: Tensor, truth: Tensor) -> dict[str, object]:
    """Sharpness is the mean step between adjacent pixels, as a share of the truth's."""
    steps = [x.diff(dim=1).abs().mean() + x.diff(dim=2).abs().mean() for x in (made, truth)]
    distance = COVARIANCES.distance(local_covariances(made), local_covariances(truth))
    return {
        "method": method,
        "rms_error": (made - truth).square().mean().sqrt().item(),
        "covariance_distance": distance.mean().item(),
        "sharpness": (steps[0] / steps[1]).item(),
    }


def run(
    folder: Path,
    out: Path,
    schedule: Schedule,
    temperature: float,
    architecture: Architecture = STREAM,
) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.manual_seed(schedule.seed)
    pictures = read_pictures(folder)
    pictures = [pictures[index].to(device) for index in torch.randperm(len(pictures))]
    held = max(1, len(pictures) // 10)
    validation, training = (
        [example(x) for x in part] for part in (pictures[held : 2 * held], pictures[2 * held :])
    )

    glow = TwoStreamGlow(COVARIANCES, COLOURS, architecture).to(device)
    trainer = Trainer(glow, training, validation, schedule)
    trainer.standardize()
    trainer.run("Manifold GLOW")
    baseline = LearnedChartFlow(architecture).to(device)
    baseline.learn(glow, training, schedule)

    truth = torch.stack([picture[:SIZE, :SIZE] for picture in pictures[:held]])
    given, sites = local_covariances(truth), Sites(torch.ones_like(truth[..., 0], dtype=torch.bool))
    with torch.no_grad():
        noise = temperature * torch.randn_like(truth).flatten(0, 2)
        ours = glow.given(given.flatten(0, 2), sites).sample(noise).view_as(truth)
        made = {"learned_chart": baseline.sample(given, temperature), "manifold_glow": ours}
    made = {method: images.nan_to_num().clamp(0, 1) for method, images in made.items()}
    write_tsv(
        out / "scores.tsv", [scores(method, images, truth) for method, images in made.items()]
    )
    sheet = torch.cat([torch.cat(list(row[:_SHOWN]), 1) for row in (*made.values(), truth)])
    pixels = (sheet * (255 + _DARKEST) - _DARKEST).clamp(0, 255).round().byte()
    Image.fromarray(pixels.cpu().numpy()).save(out / "textures.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("pictures", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--steps", type=int, default=3000, help="for each of the two models")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--temperature", type=float, default=0.7)
    options = parser.parse_args()
    schedule = Schedule(
        steps=options.steps,
        patches=options.batch,
        patch_size=SIZE,
        learning_rate=1e-3,
        distance_weight=0,
        augmented=1,
        pool=10**6,
    )
    try:
        run(options.pictures, options.out, schedule, options.temperature)
    except OdfGlowError as error:
        raise SystemExit(f"error: {error}") from error
    print((options.out / "scores.tsv").read_text())


if __name__ == "__main__":
    main()
