"""From a scan's short tensors to generated ODFs, their uncertainty, and draws from the flow."""

from pathlib import Path

import numpy as np
import torch

from bids_odfglow.diffusion.coherence import check_tensors
from bids_odfglow.diffusion.novelty import Novelty, Traits, novelty
from bids_odfglow.flow.generation import generate, sample
from bids_odfglow.io.derivatives.names import ODF_ENCODING, MapWriter
from bids_odfglow.io.files import content_hash
from bids_odfglow.io.formats.images import read_header, read_mask, read_voxels
from bids_odfglow.io.formats.models import ModelCard, load_model, model_name
from bids_odfglow.records.scans import Fits, Generated

SYNTHETIC_ODF: dict[str, object] = {
    "Description": "A synthetic ODF, predicted from tensors and not measured. It integrates to 1.",
    "OrientationEncoding": ODF_ENCODING,
}
UNCERTAINTY: dict[str, object] = {
    "Description": "The geodesic distance from the generated ODF within which 90% of plausible "
    "ODFs lie.",
    "Units": "rad",
}


def generate_scan(
    fits: Fits,
    model_file: Path,
    fold: int | None,
    samples: int,
    temperature: float,
    seed: int,
    out: Path,
    device: torch.device,
) -> Generated:
    model, card = load_model(model_file, device)
    name = model_name(model_file) if fold is None else f"fold-{fold}"
    mask, affine = read_mask(fits.scan.mask), read_header(fits.scan.mask).affine
    tensors = read_voxels(fits.short_tensor.path, mask)
    made = generate(model, tensors, mask, affine)
    traits = Traits.of(tensors, mask, made.log_likelihood)
    unlike = novelty(traits, check_tensors(tensors, mask, affine), card.traits)
    seen = not set(card.scans).isdisjoint(fits.scan.source_hashes)

    writer = MapWriter(out, fits.scan.name, mask, affine, (fits.short_tensor.path,))
    common = {**describe_generation(name, model_file, card, unlike), "SeenInTraining": seen}
    # Each scan has its own noise, whatever it is called.
    entropy = [seed, *"".join(fits.scan.source_hashes).encode()]
    random = torch.Generator().manual_seed(int(np.random.default_rng(entropy).integers(2**62)))
    drawn = tuple(
        writer.write(
            f"model-glow_param-odf_desc-sample{number}",
            sample(model, tensors, mask, affine, temperature, random),
            **SYNTHETIC_ODF,
            **common,
            Temperature=temperature,
        )
        for number in range(1, samples + 1)
    )
    notes = [f"The scan is unlike the model's training data: {cause}." for cause in unlike.causes]
    if seen:
        notes.append("The model was trained on this scan, so it is left out of accuracy and tests.")
    return Generated(
        fits=fits,
        odf=writer.write(
            "model-glow_param-odf", made.odfs, **SYNTHETIC_ODF, **common, Temperature=0
        ),
        uncertainty=writer.write(
            "model-glow_param-uncertainty", made.radius, **UNCERTAINTY, **common
        ),
        likelihood=writer.write(
            "model-glow_param-likelihood",
            made.log_likelihood,
            Description="The log density, in nats, of each tensor under the model's tensor stream.",
            **common,
        ),
        samples=drawn,
        model=name,
        fold=fold,
        seen_in_training=seen,
        novelty=unlike.score,
        notes=tuple(notes),
    )


def describe_generation(
    name: str, file: Path, card: ModelCard, unlike: Novelty
) -> dict[str, object]:
    """The sidecar fields of everything that a model makes."""
    return {
        "Synthetic": True,
        "Model": {
            "Description": "Two-stream manifold GLOW",
            "Name": name,
            "SHA256": content_hash(file),
            "Target": card.target,
        },
        "NoveltyScore": round(unlike.score, 3),
    }
