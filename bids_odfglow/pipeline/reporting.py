"""The reports, which end the participant and group levels."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from nipype import Workflow

from bids_odfglow.errors import InputError, OdfGlowError, without_folders
from bids_odfglow.io.derivatives.cache import Entry
from bids_odfglow.pipeline import finished
from bids_odfglow.pipeline.checks import named_model
from bids_odfglow.pipeline.engine.graph import given
from bids_odfglow.pipeline.engine.runner import Runner
from bids_odfglow.pipeline.group import grid_voxels
from bids_odfglow.pipeline.levels import Results
from bids_odfglow.pipeline.plan import Plan
from bids_odfglow.pipeline.workflows.report import init_group_page_wf, init_methods_wf, init_page_wf
from bids_odfglow.records.scans import Failure
from bids_odfglow.reports.records import Choices, ParticipantResults, Report, StudyResults
from bids_odfglow.settings import Settings


def write_reports(runner: Runner, plan: Plan, results: Results) -> None:
    """Write the pages and the methods.

    A participant's page that cannot be written joins `results.failures`. Any other report's error
    is kept in `results.error`.
    """
    settings, out = runner.settings, runner.settings.output_dir
    participants = finished_participants(plan, _keep_failures(plan, results.failures))
    choices, study = _choices(settings), finished.finished_test(out)
    if results.group:
        found = (tuple(results.accuracies), results.identity, tuple(results.models))
        study = finished.keep_test(out, StudyResults(results.group, participants, choices, *found))

    last, has_results = [], any(each.scans for each in participants)
    if study and settings.level == "group":
        last.append(given(init_group_page_wf(out), study=study))
    # The methods of a group test that still stands say more than any participant's.
    if study:
        inputs = {"participants": study.participants, "choices": study.choices, "test": study.test}
        last.append(given(init_methods_wf(out), **inputs))
    elif has_results:
        last.append(
            given(init_methods_wf(out), participants=participants, choices=choices, test=None)
        )
    if settings.reports_only:
        if not (has_results or any(each.failures for each in participants)):
            raise InputError(out, "holds no finished work to report; run without --reports-only")
        for each in participants:
            Entry(out, f"sub-{each.label}", "report_participant").invalidate()
        for step in ("report_group", "report_methods"):
            Entry(out, "study", step).invalidate()

    pages = runner.run("pages_wf", "Writing reports", page_workflows(settings, participants))
    for failure in pages.failures:
        reason = f"only its report failed: {failure.reason}"
        results.failures.append(Failure(failure.participant, reason))
    reports = pages.of(Report)
    try:
        reports[:0] = runner.run("summary_wf", "Summarising", last).of(Report)
    except OdfGlowError as error:
        results.error = f"the results are complete, but a report is not: {error}"
    results.reports = tuple(x for report in reports for x in report.files if x.suffix == ".html")


def finished_participants(plan: Plan, labels: Iterable[str]) -> tuple[ParticipantResults, ...]:
    settings = plan.settings
    return tuple(
        finished.finished_participant(
            settings.output_dir,
            label,
            [planned.scan for planned in plan.scans(label)],
            named_model(settings.of(label)),
        )
        for label in sorted(labels)
    )


def page_workflows(settings: Settings, found: Sequence[ParticipantResults]) -> list[Workflow]:
    workflows = []
    for each in found:
        voxels, name = grid_voxels(scan.fits for scan in each.scans), f"sub-{each.label}_wf"
        workflow = init_page_wf(settings.output_dir, each.label, voxels=voxels, name=name)
        workflows.append(
            given(workflow, participant=each, choices=_choices(settings.of(each.label)))
        )
    return workflows


def _choices(settings: Settings) -> Choices:
    return Choices(
        settings.input_type, settings.b0_threshold, settings.random_seed, settings.sloppy
    )


def _keep_failures(plan: Plan, failures: Iterable[Failure]) -> list[str]:
    """Returns those who get a page: whoever was chosen and has scans, and whoever failed."""
    settings = plan.settings
    folders: list[Path | None] = [settings.bids_dir, settings.output_dir, settings.work_dir]
    reasons = {planned.name.participant: set[str]() for planned in plan.chosen}
    for failure in failures:
        reason = without_folders(failure.reason, *folders, settings.of(failure.participant).masks)
        reasons.setdefault(failure.participant, set()).add(reason)
    for label, found in reasons.items():
        if found or not settings.reports_only:
            finished.failures_note(settings.output_dir, label).note(sorted(found))
    return list(reasons)
