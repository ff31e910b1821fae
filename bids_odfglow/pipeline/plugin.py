"""The file that --use-plugin names, as fMRIPrep takes it: YAML with `plugin` and `plugin_args`."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from pydantic import PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from bids_odfglow.errors import InputError
from bids_odfglow.io.text import read_text

_LOCAL = ("MultiProc", "LegacyMultiProc", "Linear")
_BATCH = ("SLURM", "SGE", "PBS", "LSF")


@dataclass(frozen=True)
class Limits:
    """Those of `plugin_args` that are read here. Nipype's plugin is given all of them."""

    n_procs: PositiveInt | None = None
    memory_gb: PositiveFloat | None = None
    max_jobs: PositiveInt = 500
    job_finished_timeout: PositiveFloat = 60
    """How long a shared file system may take to show a finished job's result, in seconds."""
    sbatch_args: str = ""
    gpu_sbatch_args: str = "--gres=gpu:1"


@dataclass(frozen=True)
class Plugin:
    name: str = "MultiProc"
    arguments: dict[str, Any] = field(default_factory=dict)
    limits: Limits = Limits()

    @property
    def submits_jobs(self) -> bool:
        return self.name in _BATCH


def read_plugin(path: Path | None) -> Plugin:
    if path is None:
        return Plugin()
    try:
        choice = yaml.safe_load(read_text(path))
    except yaml.YAMLError as error:
        raise InputError(path, "not YAML: " + " ".join(str(error).split())) from error
    if not isinstance(choice, dict) or "plugin" not in choice:
        raise InputError(path, "names no Nipype plugin; add a line such as `plugin: SLURM`")
    if stray := sorted(map(str, choice.keys() - {"plugin", "plugin_args"})):
        raise InputError(path, f"sets {stray[0]}, which belongs, indented, under `plugin_args:`")
    known = {name.lower(): name for name in (*_BATCH, *_LOCAL)}
    if (name := known.get(str(choice["plugin"]).strip().lower())) is None:
        raise InputError(path, f"names {choice['plugin']}; use one of {', '.join(known.values())}")
    arguments = choice.get("plugin_args") or ({"n_procs": 1} if name == "Linear" else {})
    try:
        return Plugin(name, arguments, TypeAdapter(Limits).validate_python(arguments))
    except ValidationError as error:
        fault = error.errors()[0]
        place = " ".join(map(str, ("plugin_args", *fault["loc"])))
        raise InputError(path, f"{place}: {fault['msg']}") from error
