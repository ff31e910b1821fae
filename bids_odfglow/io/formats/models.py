"""Model files: safetensors, with a card of settings inside. Loading one never runs code."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

import safetensors.torch
import torch
from pydantic import TypeAdapter
from safetensors import SafetensorError, safe_open

from bids_odfglow import __version__
from bids_odfglow.diffusion.novelty import Traits
from bids_odfglow.errors import InputError
from bids_odfglow.flow.odf_glow import OdfGlow
from bids_odfglow.flow.presets import Architecture, Schedule
from bids_odfglow.flow.training import Progress
from bids_odfglow.io.files import replacing

FORMAT_VERSION = 1
PRETRAINED = Path(__file__).parents[2] / "models" / "pretrained.safetensors"

# One key, because safetensors writes several in an order that changes from run to run.
_KEY = "bids-odfglow"


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    """What a model is, and what it was trained on."""

    architecture: Architecture
    schedule: Schedule
    target: str
    """The kind of ODF that it predicts, in words."""
    scans: tuple[str, ...]
    """The content hashes of all real runs that it, or the model it started from, was trained on."""
    traits: tuple[Traits, ...]
    history: tuple[Progress, ...]
    started_from: str | None = None
    software: str = __version__


def model_name(path: Path) -> str:
    return "pretrained" if path == PRETRAINED else path.name


def save_model(path: Path, model: OdfGlow, card: ModelCard) -> Path:
    weights = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
    metadata = {_KEY: json.dumps({"format_version": FORMAT_VERSION, **asdict(card)})}
    with replacing(path) as partial:
        partial.write_bytes(safetensors.torch.save(weights, metadata))
    return path


def read_card(path: Path) -> ModelCard:
    try:
        with safe_open(path, "pt") as file:
            fields = json.loads((file.metadata() or {})[_KEY])
        if (version := fields["format_version"]) > FORMAT_VERSION:
            raise InputError(path, f"has model format {version}; upgrade bids-odfglow to read it")
        return TypeAdapter(ModelCard).validate_python(fields)
    except FileNotFoundError as error:
        raise InputError(path, "does not exist; --model takes a file or a known name") from error
    except (OSError, SafetensorError, KeyError, TypeError, ValueError) as error:
        raise InputError(path, "is not a whole bids-odfglow model file") from error


def load_model(path: Path, device: torch.device | str = "cpu") -> tuple[OdfGlow, ModelCard]:
    card, weights = read_card(path), safetensors.torch.load_file(path)
    try:
        # On the meta device, a card that overstates its sizes takes no memory.
        with torch.device("meta"):
            model = OdfGlow(card.architecture)
        model.load_state_dict({name: x.clone() for name, x in weights.items()}, assign=True)
    except RuntimeError as error:
        raise InputError(path, "holds weights that do not fit its own settings") from error
    if not all(value.isfinite().all() for value in weights.values()):
        raise InputError(path, "holds weights that are not finite; train it again")
    return model.to(device), card
