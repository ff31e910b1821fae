"""From a scan's short part to generated ODFs and fibres, their uncertainty, and draws."""

from pathlib import Path

import numpy as np
import torch

from bids_odfglow.diffusion.pairs import volumes_for
from bids_odfglow.flow.generation import sample
from bids_odfglow.flow.inputs import ModelInput
from bids_odfglow.io.derivatives.generated import GENERATED_MAPS
from bids_odfglow.io.derivatives.names import MapWriter
from bids_odfglow.io.formats.gradients import preprocessed_table
from bids_odfglow.io.formats.images import read_header, read_mask, read_voxels
from bids_odfglow.io.formats.models import load_model, model_name
from bids_odfglow.models.prediction import predict, wanted_of
from bids_odfglow.records.scans import Fits, Generated
from bids_odfglow.settings import ModelInputKind


def generate_scan(
    fits: Fits,
    model_file: Path,
    model_input: ModelInputKind,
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
    table, short = preprocessed_table(fits.scan), np.array(fits.short_volumes)
    rest = np.array(fits.reference_volumes, int)
    wanted = wanted_of(card, table, short, rest)
    if model_input == "signal" and card.sees_signal:
        source, signal = fits.scan.dwi, read_voxels(fits.scan.dwi, mask, fits.short_volumes)
        scan = ModelInput.of_signal(signal.to(device), table[short], mask, affine, wanted)
    else:
        source = fits.short_tensor.path
        scan = ModelInput(read_voxels(source, mask), mask, affine, wanted=wanted)
    predicted = predict(model, card, scan)
    seen = not set(card.scans).isdisjoint(fits.scan.source_hashes)

    writer = MapWriter(out, fits.scan.name, mask, affine, (source,))
    common = {**predicted.sidecar(name, model_file), "SeenInTraining": seen}
    images = {
        field: writer.write(f"model-glow_param-{kind.param}", values, **kind.fields, **common)
        for field, kind in GENERATED_MAPS.items()
        if (values := kind.values(predicted.generation)) is not None
    }
    # Each scan has its own noise, whatever it is called.
    entropy = [seed, *"".join(fits.scan.source_hashes).encode()]
    random = torch.Generator().manual_seed(int(np.random.default_rng(entropy).integers(2**62)))
    drawn = tuple(
        writer.write(
            f"model-glow_param-odf_desc-sample{number}",
            sample(model, predicted.scan, temperature, random),
            **{**GENERATED_MAPS["odf"].fields, "Temperature": temperature},
            **common,
        )
        for number in range(1, samples + 1)
    )
    causes = predicted.novelty.causes
    notes = [f"The scan is unlike the model's training data: {cause}." for cause in causes]
    if seen:
        notes.append("The model was trained on this scan, so it is left out of accuracy and tests.")
    if fits.reference and volumes_for(wanted.kind, table, rest) is None:
        notes.append(
            f"The model predicts {card.target}, which cannot be fitted to this scan, "
            "so its accuracy is not measured."
        )
    return Generated(
        fits=fits,
        samples=drawn,
        model=name,
        fold=fold,
        seen_in_training=seen,
        novelty=predicted.novelty.score,
        notes=tuple(notes),
        odf_kind=predicted.scan.wanted.kind,
        **images,
    )
