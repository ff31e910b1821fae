"""The file that --use-plugin names, as fMRIPrep takes it: YAML with `plugin` and `plugin_args`."""

import shlex
from dataclasses import dataclass
from pathlib import Path

import yaml
from pydantic import PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from bids_odfglow.errors import InputError
from bids_odfglow.io.text import read_text

_NAMES = ("SLURM", "MultiProc", "LegacyMultiProc", "Linear")


@dataclass(frozen=True)
class Arguments:
    """Those of `plugin_args` that have an effect here."""

    n_procs: PositiveInt | None = None
    memory_gb: PositiveFloat | None = None
    max_jobs: PositiveInt = 500
    job_finished_timeout: PositiveFloat = 60
    """How long a shared file system may take to show a finished job's result, in seconds."""
    sbatch_args: str = ""
    gpu_sbatch_args: str = "--gres=gpu:1"
    template: str = "#!/bin/bash"
    """The start of each batch script, or the name of a file that holds it."""

    def __post_init__(self) -> None:
        for text in (self.sbatch_args, self.gpu_sbatch_args):
            shlex.split(text)


@dataclass(frozen=True)
class Plugin:
    name: str = "MultiProc"
    arguments: Arguments = Arguments()

    @property
    def submits_jobs(self) -> bool:
        return self.name == "SLURM"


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
    known = {name.lower(): name for name in _NAMES}
    if (name := known.get(str(choice["plugin"]).strip().lower())) is None:
        raise InputError(path, f"names {choice['plugin']}; use one of {', '.join(_NAMES)}")
    arguments = choice.get("plugin_args") or ({"n_procs": 1} if name == "Linear" else {})
    try:
        return Plugin(name, TypeAdapter(Arguments).validate_python(arguments))
    except ValidationError as error:
        fault = error.errors()[0]
        place = " ".join(map(str, ("plugin_args", *fault["loc"])))
        raise InputError(path, f"{place}: {fault['msg']}") from error
