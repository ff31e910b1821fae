"""`bids-odfglow BIDS OUT LEVEL`."""

import logging
import sys
from collections.abc import Sequence
from typing import Any

from bids_odfglow.cli.parser import build_parser
from bids_odfglow.cli.terminal import log, run_command


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = vars(build_parser().parse_args(argv))
    return run_command(lambda: run(arguments, argv))


def run(arguments: dict[str, Any], argv: Sequence[str]) -> int:
    # Imported late, so that --help and mistakes in the arguments answer at once.
    from bids_odfglow.cli import summary
    from bids_odfglow.cli.choices import remember, resolve_settings
    from bids_odfglow.cli.provenance import recording
    from bids_odfglow.pipeline.checks import check
    from bids_odfglow.pipeline.run import run_level

    settings = resolve_settings(arguments)
    log.setLevel(logging.DEBUG if settings.verbose else logging.INFO)
    logging.getLogger("nipype").handlers = [logging.NullHandler()]
    checked = check(settings)
    if settings.dry_run:
        print(summary.describe_plan(settings, checked))
        return int(bool(checked.failures))
    with recording(settings, checked, argv) as record:
        if not settings.reports_only:
            remember(settings)
        log.info(summary.opening(settings, checked))
        results = run_level(settings, checked)
        record(results)
        print(summary.closing(settings, checked, results))
        for line in summary.failure_lines(results.failures):
            log.error(line)
        if results.unreported:
            log.error("error: %s", results.unreported)
    return int(bool(results.failures or results.unreported))
