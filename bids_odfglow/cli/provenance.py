"""A folder in OUT/logs for each run: its command, settings, versions, inputs and log."""

import logging
import platform
import re
import shlex
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from importlib import metadata

from bids_odfglow import __version__
from bids_odfglow.cli.terminal import log
from bids_odfglow.io.files import write_json
from bids_odfglow.io.receipts import remembered_hash
from bids_odfglow.io.settings_files import write_settings
from bids_odfglow.pipeline.checks import Checked
from bids_odfglow.pipeline.levels import Results
from bids_odfglow.settings import STUDY_FIELDS, Settings


@contextmanager
def recording(
    settings: Settings, checked: Checked, argv: Sequence[str]
) -> Iterator[Callable[[Results], None]]:
    """Record the run's start now, and its results through the function that is yielded."""
    started = datetime.now(UTC)
    name = f"{started:%Y%m%dT%H%M%SZ}-{settings.level}-{uuid.uuid4().hex[:6]}"
    folder = settings.output_dir / "logs" / "runs" / name
    write_settings(folder / "settings.toml", settings, STUDY_FIELDS)
    provenance = {
        "Command": shlex.join(["bids-odfglow", *argv]),
        "Started": started.isoformat(timespec="seconds"),
        "Seed": settings.random_seed,
        "Correction": checked.correction,
        "Resources": asdict(checked.resources),
        "Versions": _versions(),
    }
    write_json(folder / "provenance.json", provenance)

    def record(results: Results) -> None:
        scans = [
            each.scan
            for name in results.fits
            for each in checked.plan.scans(name.participant)
            if each.name == name
        ]
        runs = [run for scan in scans for run in (*scan.runs, *scan.opposed)]
        files = {path for run in runs for path in (run.image, run.bval, run.bvec) if path}
        hashes = {str(path): remembered_hash(settings.output_dir, path) for path in sorted(files)}
        ending = {"InputSHA256": hashes, "Failures": [asdict(each) for each in results.failures]}
        write_json(folder / "provenance.json", provenance | ending)

    with closing(logging.FileHandler(folder / "log.txt", encoding="utf-8")) as handler:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
        log.addHandler(handler)
        try:
            yield record
        finally:
            log.removeHandler(handler)


def _versions() -> dict[str, str]:
    required = [line for line in metadata.requires("bids-odfglow") or () if "extra" not in line]
    names = [re.split(r"[^\w-]", line)[0] for line in required]
    own = {"bids-odfglow": __version__, "python": platform.python_version()}
    return own | {name: metadata.version(name) for name in names}
