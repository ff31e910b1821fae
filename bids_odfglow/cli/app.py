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
    from bids_odfglow.pipeline.run import run_level, taking_turn

    settings = resolve_settings(arguments)
    log.setLevel(logging.DEBUG if settings.verbose else logging.INFO)
    logging.getLogger("nipype").handlers = [logging.NullHandler()]
    checked = check(settings)
    if settings.dry_run or settings.print_plan:
        describe = summary.plan_records if settings.print_plan else summary.describe_plan
        print(describe(settings, checked))
        return int(bool(checked.failures))
    with taking_turn(checked) as job, recording(settings, checked, argv) as record:
        if not settings.reports_only:
            remember(settings)
        log.info(summary.opening(settings, checked))
        results = run_level(checked, job)
        record(results)
        print(summary.closing(settings, checked, results))
        for line in summary.failure_lines(results.failures):
            log.error(line)
        if results.error:
            log.error("error: %s", results.error)
    return int(bool(results.failures or results.error))
