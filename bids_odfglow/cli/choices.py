"""One `Settings` from three sources: what OUT remembers, then a settings file, then the flags."""

import logging
from pathlib import Path
from typing import Any

from bids_odfglow.io.jobs import locked
from bids_odfglow.io.settings_files import read_settings, write_settings
from bids_odfglow.settings import GROUP_FIELDS, STUDY_FIELDS, Settings, Study, flag, with_paths_from

_PREFIXES = {"participant_label": "sub-", "exclude": "sub-", "session_label": "ses-"}

_log = logging.getLogger(__name__)


def remembered_file(out: Path) -> Path:
    return out / "logs" / "settings.toml"


def resolve_settings(arguments: dict[str, Any]) -> Settings:
    given = with_paths_from(Path.cwd(), arguments)
    if config_file := given.pop("config_file", None):
        given = read_settings(config_file) | given
    inherited = {name: value for name, value in _inheritance(given).items() if name not in given}
    if unusual := [
        flag(name) for name, value in inherited.items() if value != getattr(Study, name)
    ]:
        _log.info("Keeping %s from %s", ", ".join(unusual), remembered_file(given["output_dir"]))
    values = inherited | given
    for name, prefix in _PREFIXES.items():
        values[name] = tuple(label.strip().removeprefix(prefix) for label in values.get(name, ()))
    return Settings(**values)


def _inheritance(given: dict[str, Any]) -> dict[str, Any]:
    """The participant level starts afresh, unless it only adds to a study with trained folds."""
    out = given["output_dir"]
    adding = given.get("participant_label") and any((out / "models").glob("fold-*.safetensors"))
    afresh = given["level"] == "participant" and not adding and not given.get("reports_only")
    if afresh or not remembered_file(out).exists():
        return {}
    remembered = read_settings(remembered_file(out))
    if given["level"] == "train":
        # There it names a starting point, not the model to generate with.
        remembered.pop("model", None)
    return remembered


def remember(settings: Settings) -> None:
    """Keep the settings that made OUT. One group test's, or a reusable model's, are not those."""
    path = remembered_file(settings.output_dir)
    passing: tuple[str, ...] = ()
    if settings.level == "group":
        passing = GROUP_FIELDS
    elif settings.level == "train" and settings.fold is None:
        passing = ("model", "preset", "train_steps")
    with locked(path.with_suffix(".lock")):
        before = read_settings(path) if path.exists() else {}
        kept = {name: before.get(name) for name in passing}
        write_settings(path, vars(settings) | kept, STUDY_FIELDS)
