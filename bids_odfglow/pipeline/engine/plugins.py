"""The file that --use-plugin names, as fMRIPrep takes it: YAML with `plugin` and `plugin_args`."""

import shlex
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml
from nipype.pipeline import plugins
from nipype.pipeline.plugins.base import GraphPluginBase
from pydantic import PositiveFloat, PositiveInt, TypeAdapter, ValidationError

from bids_odfglow.errors import InputError, SettingsError
from bids_odfglow.io.text import read_text

NIPYPE_PLUGINS = {x[:-6]: kind for x, kind in vars(plugins).items() if x.endswith("Plugin")}
_LOCAL = ("MultiProc", "LegacyMultiProc", "Linear")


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
    request_memory: bool = True
    template: str = "#!/bin/bash"
    """The start of each batch script, or the name of a file that holds it."""

    def __post_init__(self) -> None:
        for text in (self.sbatch_args, self.gpu_sbatch_args):
            shlex.split(text)


@dataclass(frozen=True)
class Plugin:
    name: str = "MultiProc"
    arguments: Arguments = Arguments()
    plugin_args: dict[str, Any] = field(default_factory=dict)
    """As they were written, for a plugin that is not ours."""

    @property
    def submits_jobs(self) -> bool:
        return self.name not in _LOCAL

    def check(self, work: Path) -> None:
        # Nipype pastes the path between quotes in Python source, and into a glob pattern.
        if self.submits_jobs and (odd := sorted(set(str(work)) & set("'\\["))):
            raise InputError(work, f"Nipype's scripts cannot hold a {odd[0]}; choose another -w")
        if self.name == "SLURM" and not shutil.which("sbatch"):
            raise SettingsError("--use-plugin: sbatch is not on PATH; run outside any container")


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
    # The others submit a whole graph and return, and each stage is built from the last's results.
    waiting = [x for x, kind in NIPYPE_PLUGINS.items() if not issubclass(kind, GraphPluginBase)]
    known = {name.lower(): name for name in waiting if name != "Debug"}
    if (name := known.get(str(choice["plugin"]).strip().lower())) is None:
        advice = f"use one that waits for its jobs: {', '.join(sorted(known.values()))}"
        raise InputError(path, f"names {choice['plugin']}; {advice}")
    arguments = choice.get("plugin_args") or ({"n_procs": 1} if name == "Linear" else {})
    try:
        return Plugin(name, TypeAdapter(Arguments).validate_python(arguments), arguments)
    except ValidationError as error:
        fault = error.errors()[0]
        place = " ".join(map(str, ("plugin_args", *fault["loc"])))
        raise InputError(path, f"{place}: {fault['msg']}") from error
