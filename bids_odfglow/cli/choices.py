"""One `Settings` from three sources: what OUT remembers, then a settings file, then the flags."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from bids_odfglow.errors import SettingsError
from bids_odfglow.io.derivatives.jobs import locked
from bids_odfglow.io.formats.settings_files import read_settings, settings_text, write_settings
from bids_odfglow.settings import GROUP_FIELDS, STUDY_FIELDS, Settings, flag, with_paths_from

_PREFIXES = {"participant_label": "sub-", "exclude": "sub-", "session_label": "ses-"}
_SLOPPY_STEPS = 20
_OF_ONE_JOB = ("bids_dir", "output_dir", "level", "device", "dry_run")

_log = logging.getLogger(__name__)


def remembered_file(out: Path) -> Path:
    return out / "logs" / "settings.toml"


def resolve_settings(arguments: dict[str, Any]) -> Settings:
    given = with_paths_from(Path.cwd(), arguments)
    if "folds" in given and "test_fraction" in given:
        raise SettingsError("--folds and --test-fraction are alternatives; give one")
    if "folds" in given:
        given["test_fraction"] = None
    if config_file := given.pop("config_file", None):
        stated = read_settings(config_file)
        if not _is_part_of_plan(given, stated.get("planned_level")):
            stated.pop("planned_level", None)
        given = stated | given
    values = given if "planned_level" in given else _completed(given)
    for name, prefix in _PREFIXES.items():
        values[name] = tuple(label.strip().removeprefix(prefix) for label in values.get(name, ()))
    return Settings(**values)


def planned_settings(settings: Settings) -> str:
    """As TOML, with which jobs at any level do their part of this very run."""
    values = vars(settings) | {"planned_level": settings.planned_level or settings.level}
    names = [x for x in values if x not in _OF_ONE_JOB and values[x] != getattr(Settings, x)]
    return settings_text(values, names)


def _is_part_of_plan(flags: dict[str, Any], planned_level: str | None) -> bool:
    """Otherwise a plan's file is a settings file like any other."""
    for_the_study = flags["level"] == "participant" or "fold" in flags
    included = flags["level"] == planned_level or (for_the_study and planned_level != "train")
    return included and flags.keys().isdisjoint(STUDY_FIELDS)


def _completed(given: dict[str, Any]) -> dict[str, Any]:
    remembered = _inheritance(given)
    # A quick look at the groups must not replace models that were trained in earnest.
    if given.get("sloppy") and not (given["level"] == "group" and remembered):
        given = {"train_steps": _SLOPPY_STEPS} | given
    inherited = {name: value for name, value in remembered.items() if name not in given}
    if unusual := [flag(x) for x, value in inherited.items() if value != getattr(Settings, x)]:
        _log.info("Keeping %s from %s", ", ".join(unusual), remembered_file(given["output_dir"]))
    return inherited | given


def _inheritance(given: dict[str, Any]) -> dict[str, Any]:
    """A participant run on the whole dataset starts afresh. Every other run adds to a study."""
    out, level = given["output_dir"], given["level"]
    fitting = level == "participant" and not given.get("reports_only")
    if not remembered_file(out).exists() or (fitting and not given.get("participant_label")):
        return {}
    remembered, dropped = read_settings(remembered_file(out)), list[str]()
    # At the train level it names a starting point, and for participants `none` only says "stop".
    if level == "train" or (fitting and remembered.get("model") == "none"):
        dropped += ["model"]
    if fitting and remembered.get("sloppy") and not any(out.glob("models/fold-*.safetensors")):
        dropped += ["sloppy", "train_steps"]
    return {name: value for name, value in remembered.items() if name not in dropped}


def remember(settings: Settings) -> None:
    """Keep the settings that made OUT. One group test's, or a reusable model's, are not those."""
    path = remembered_file(settings.output_dir)
    if settings.planned_level:
        settings = replace(settings, level=settings.planned_level, participant_label=(), fold=None)
    with locked(path.with_suffix(".lock")):
        before = read_settings(path) if path.exists() else {}
        passing: tuple[str, ...] = ()
        if settings.level == "group":
            passing = (*GROUP_FIELDS, "sloppy") if before else GROUP_FIELDS
        elif settings.level == "train" and settings.fold is None:
            passing = STUDY_FIELDS if before else ("model", "preset", "train_steps", "sloppy")
        elif before and settings.participant_label and settings.model == "none":
            passing = ("model",)
        kept = {name: before.get(name) for name in passing}
        write_settings(path, vars(settings) | kept, STUDY_FIELDS)
