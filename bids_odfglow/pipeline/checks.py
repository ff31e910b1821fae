"""Everything that can be found wrong before any work starts, and before anything is written."""

from dataclasses import dataclass
from pathlib import Path

from bids_odfglow.errors import InputError, SettingsError
from bids_odfglow.io.files import check_writable
from bids_odfglow.io.formats.models import load_model
from bids_odfglow.io.fsl import find_fsl
from bids_odfglow.io.text import read_json
from bids_odfglow.pipeline.engine.batch import check_batch
from bids_odfglow.pipeline.engine.plugin import read_plugin
from bids_odfglow.pipeline.engine.resources import Resources
from bids_odfglow.pipeline.plan import Plan
from bids_odfglow.pipeline.workflows.train import named_model, training_recipe
from bids_odfglow.records.scans import Failure
from bids_odfglow.settings import Settings


@dataclass(frozen=True)
class Checked:
    plan: Plan
    resources: Resources
    correction: str
    """What `auto` and the input type come to: fsl, builtin or none."""
    failures: tuple[Failure, ...]
    """Participants who are already known to fail. The others go on."""


def check(settings: Settings) -> Checked:
    resources = Resources.of(settings)
    correction = _correction(settings, resources)
    _check_folders(settings)
    check_batch(read_plugin(settings.use_plugin), settings.work_dir or settings.output_dir)
    if model := named_model(settings):
        load_model(model)
    training_recipe(settings)
    plan = Plan(settings)
    failures = plan.failures()
    if not plan.chosen and not failures:
        raise InputError(settings.bids_dir, "holds no diffusion scan for the chosen participants")
    for planned in plan.chosen:
        plan.draw(planned)
    if settings.level == "train":
        _check_training(plan)
    elif settings.model == "auto" and settings.preset == "paper" and not plan.cross_fitting:
        raise SettingsError("--preset paper has no pretrained model, and too few scans are long")
    if settings.level == "group" and plan.chosen and not settings.reports_only:
        from bids_odfglow.pipeline.cohort import check_design

        check_design(settings, plan.table, [planned.name for planned in plan.chosen])
    if not (settings.skip_bids_validation or settings.reports_only):
        failures += plan.misnamed()
    return Checked(plan, resources, correction, tuple(failures))


def _correction(settings: Settings, resources: Resources) -> str:
    if settings.input_type != "bids":
        if settings.correction in ("fsl", "builtin"):
            raise SettingsError(f"{settings.input_type} scans are corrected; omit --correction")
        return "none"
    if settings.correction in ("builtin", "none"):
        return settings.correction
    if find_fsl(cuda=resources.device == "cuda"):
        return "fsl"
    if settings.correction == "fsl":
        raise SettingsError("--correction fsl: FSL's eddy and topup are not on PATH or in FSLDIR")
    return "builtin"


def _check_folders(settings: Settings) -> None:
    for folder in filter(None, (settings.output_dir, settings.work_dir)):
        if _in_dataset(folder, settings.bids_dir):
            suggestion = settings.bids_dir / "derivatives" / "odfglow"
            raise InputError(folder, f"lies in the input dataset; choose another, or {suggestion}")
        if folder.exists() and not folder.is_dir():
            raise InputError(folder, "is a file, not a folder")
    if settings.work_dir:
        check_writable(settings.work_dir)
    description = settings.output_dir / "dataset_description.json"
    if description.exists() and "bids-odfglow" not in str(
        read_json(description).get("GeneratedBy")
    ):
        raise InputError(settings.output_dir, "holds another dataset; choose a folder of its own")


def _in_dataset(folder: Path, dataset: Path) -> bool:
    return folder.is_relative_to(dataset) and not folder.is_relative_to(dataset / "derivatives")


def _check_training(plan: Plan) -> None:
    settings = plan.settings
    if settings.fold is None:
        if plan.chosen and not any(planned.is_long for planned in plan.chosen):
            raise InputError(settings.bids_dir, "has no scan of 45 directions or more to train on")
    elif not plan.cross_fitting:
        raise SettingsError("--fold: fewer than two families have long scans, so there are none")
    elif settings.fold not in plan.folds.values():
        known = sorted({fold for fold in plan.folds.values() if fold is not None})
        raise SettingsError(f"--fold must be one of {', '.join(map(str, known))}")
