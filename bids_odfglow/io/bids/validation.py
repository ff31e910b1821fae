"""The BIDS validator's verdict on how diffusion images are named and placed.

A misnamed image would be missed, or taken for another session's, and no reader can notice that.
Contents are left to the readers, which accept more than BIDS does and name each cause. So the
validator sees a skeleton of the chosen participants' names, and has nothing to fetch.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from bids_odfglow.errors import InputError, SettingsError
from bids_odfglow.io.bids.index import Index
from bids_odfglow.io.bids.names import IMAGE_EXTENSIONS, children, session_folders
from bids_odfglow.io.files import write_json
from bids_odfglow.io.text import read_json
from bids_odfglow.records.scans import Failure
from bids_odfglow.settings import Settings

_PROGRAM = "bids-validator-deno"
_OR_SKIP = "or add --skip-bids-validation"
# The most telling first.
_NAMING_CODES = (
    *("NOT_INCLUDED", "MISSING_REQUIRED_ENTITY", "ENTITY_WITH_NO_LABEL", "INVALID_ENTITY_LABEL"),
    *("ENTITY_NOT_IN_RULE", "ALL_FILENAME_RULES_HAVE_ISSUES", "DATATYPE_MISMATCH"),
    *("INVALID_LOCATION", "FILENAME_MISMATCH"),
)


def validate(settings: Settings, participants: Sequence[str]) -> list[Failure]:
    """The participants whose diffusion images break BIDS's naming rules, one failure each."""
    if settings.input_type != "bids":
        return []
    root = settings.bids_dir
    description = root / "dataset_description.json"
    if not description.exists():
        raise InputError(description, f"is missing, and BIDS requires it; add it, {_OR_SKIP}")
    kind = "derivative" if read_json(description).get("DatasetType") == "derivative" else "raw"
    filter_file = settings.bids_filter_file
    index = None if filter_file is None else Index(root, participants, filter_file, None)
    owners: dict[str, str] = {}
    causes: dict[str, InputError] = {}
    for label in participants:
        try:
            images = _diffusion_images(root / f"sub-{label}", settings.session_label)
            sources = (image.relative_to(root) for image in images)
            chosen = (each for each in sources if index is None or each in index.images(label))
            owners |= {source.as_posix(): label for source in chosen}
        except InputError as error:
            causes[label] = error
    for source in owners:
        if Path(source).parent.name != "dwi":
            cause = f"a diffusion image belongs in a dwi folder; move it, {_OR_SKIP}"
            causes.setdefault(owners[source], InputError(root / source, cause))
    for source, fault in _naming_faults(list(owners), kind):
        cause = f"not a valid BIDS name ({fault}); rename it, {_OR_SKIP}"
        causes.setdefault(owners[source], InputError(root / source, cause))
    return [Failure(label, str(causes[label])) for label in sorted(causes)]


def _diffusion_images(participant: Path, sessions: Sequence[str]) -> Iterator[Path]:
    """The images that are named as diffusion data, or that have a `.bval`."""
    for session, folder in session_folders(participant):
        if session is not None and sessions and session not in sessions:
            continue
        for path in [*children(folder), *children(folder / "dwi")]:
            stem, dot, extension = path.name.partition(".")
            if dot + extension in IMAGE_EXTENSIONS and (
                stem.endswith("_dwi")
                or ("_dwi" not in stem and path.with_name(f"{stem}.bval").exists())
            ):
                yield path


def _naming_faults(sources: Sequence[str], kind: str) -> Iterator[tuple[str, str]]:
    if not sources:
        return
    with tempfile.TemporaryDirectory(prefix="odfglow-validation-") as scratch:
        skeleton = Path(scratch, "dataset")
        description = {"Name": "names only", "BIDSVersion": "1.10.0", "DatasetType": kind}
        write_json(skeleton / "dataset_description.json", description)
        for source in sources:
            (skeleton / source).parent.mkdir(parents=True, exist_ok=True)
            (skeleton / source).touch()
        issues = _run_validator(skeleton, scratch)
    faults = [issue for issue in issues if issue["code"] in _NAMING_CODES]
    for issue in sorted(faults, key=lambda issue: _NAMING_CODES.index(issue["code"])):
        source = issue.get("location", "").lstrip("/")
        detail = " ".join(issue.get("issueMessage", "").split())
        if source in sources:
            yield source, f"{issue['code']}: {detail}".removesuffix(": ")


def _run_validator(dataset: Path, scratch: str) -> list[dict[str, Any]]:
    program = shutil.which(_PROGRAM, path=Path(sys.executable).parent) or shutil.which(_PROGRAM)
    if program is None:
        raise SettingsError(f"{_PROGRAM} is not installed; install it, {_OR_SKIP}")
    # BIDS_SCHEMA would send the validator to the network, and Deno reads and writes in HOME.
    environment = {key: value for key, value in os.environ.items() if key != "BIDS_SCHEMA"}
    environment |= dict.fromkeys(("HOME", "DENO_DIR"), scratch)
    environment |= dict.fromkeys(("DENO_NO_UPDATE_CHECK", "NO_COLOR"), "1")
    command = [
        program,
        "--format",
        "json",
        "--ignoreWarnings",
        "--ignoreNiftiHeaders",
        str(dataset),
    ]
    done = subprocess.run(command, capture_output=True, env=environment, check=False)
    try:
        return list(json.loads(done.stdout)["issues"]["issues"])
    except (ValueError, KeyError) as error:
        detail = " ".join(done.stderr.decode(errors="replace").split())[:200]
        raise SettingsError(f"{_PROGRAM} failed ({detail}); reinstall it, {_OR_SKIP}") from error
