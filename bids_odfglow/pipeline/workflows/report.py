"""The reports, which end the participant and group levels."""

from collections.abc import Sequence
from pathlib import Path

from nipype import Node, Workflow

from bids_odfglow.errors import InputError, OdfGlowError
from bids_odfglow.pipeline.checks import Checked
from bids_odfglow.pipeline.engine.nodes import Context, node_name, step_node
from bids_odfglow.pipeline.engine.runner import Runner
from bids_odfglow.pipeline.levels import Results
from bids_odfglow.pipeline.workflows.participant import scan_memory_gb, side_by_side
from bids_odfglow.pipeline.workflows.train import named_model
from bids_odfglow.records.group import GroupResult
from bids_odfglow.records.scans import Failure, ScanName
from bids_odfglow.reports.records import Choices, ParticipantResults, Report, StudyResults
from bids_odfglow.settings import Settings
from bids_odfglow.steps.report import report_group, report_methods, report_participant
from bids_odfglow.steps.report_inputs import FinishedResults


def write_reports(runner: Runner, checked: Checked, results: Results) -> tuple[Path, ...]:
    """Write the pages and the methods, and return the pages, with the group's first.

    A participant's page that cannot be written joins `results.failures`. Any other report's error
    is kept in `results.unreported`.
    """
    settings, context = runner.settings, runner.context
    holdings = FinishedResults(context.out, named_model(settings))
    participants = _participants(holdings, checked, results, settings.reports_only)
    choices, study = _choices(settings), holdings.study()
    if results.group:
        found = (tuple(results.accuracies), results.identity, tuple(results.models))
        study = holdings.keep_study(StudyResults(results.group, participants, choices, *found))
    results.outdated_test = study is None and holdings.has_been_tested()
    if settings.reports_only:
        _check_finished(context.out, participants, settings.level == "group" and study is None)

    nodes = [_participant_node(context, participant, choices) for participant in participants]
    last = []
    # The methods of a group test that still stands say more than any participant's.
    if study:
        last.append(_methods_node(context, study.participants, study.choices, study.test))
    elif any(participant.scans for participant in participants):
        last.append(_methods_node(context, participants, choices, None))
    if study and settings.level == "group":
        last.append(step_node(report_group, context, study=study))
    if settings.reports_only:
        for node in (*nodes, *last):
            node.interface.receipt.withdraw()

    files = _written(runner, results, "pages_wf", "Writing reports", nodes)
    files[:0] = _written(runner, results, "summary_wf", "Summarising", last)
    return tuple(path for path in files if path.suffix == ".html")


def has_current_page(settings: Settings, context: Context, results: ParticipantResults) -> bool:
    return _participant_node(context, results, _choices(settings)).interface.recall() is not None


def _choices(settings: Settings) -> Choices:
    return Choices(
        settings.input_type, settings.b0_threshold, settings.random_seed, settings.sloppy
    )


def _participants(
    holdings: FinishedResults, checked: Checked, results: Results, reports_only: bool
) -> tuple[ParticipantResults, ...]:
    """Those who were chosen and have scans, and whoever failed."""
    reasons: dict[str, set[str]] = {
        planned.name.participant: set() for planned in checked.plan.chosen
    }
    for failure in results.failures:
        reasons.setdefault(failure.participant, set()).add(failure.reason)
    for label, found in reasons.items():
        if found or not reports_only:
            holdings.keep_failures(label, tuple(sorted(found)))
    return tuple(
        holdings.participant(label, [planned.scan for planned in checked.plan.scans(label)])
        for label in sorted(reasons)
    )


def _check_finished(out: Path, participants: Sequence[ParticipantResults], untested: bool) -> None:
    if untested or not any(each.scans or each.failures for each in participants):
        work = "and current group test" if untested else "work"
        raise InputError(out, f"holds no finished {work} to report; run without --reports-only")


def _participant_node(context: Context, participant: ParticipantResults, choices: Choices) -> Node:
    return step_node(
        report_participant,
        context,
        owner=ScanName(participant.label),
        mem_gb=max((scan_memory_gb(scan.fits) for scan in participant.scans), default=1.0),
        participant=participant,
        choices=choices,
    )


def _methods_node(
    context: Context,
    participants: tuple[ParticipantResults, ...],
    choices: Choices,
    test: GroupResult | None,
) -> Node:
    return step_node(report_methods, context, participants=participants, choices=choices, test=test)


def _written(
    runner: Runner, results: Results, name: str, title: str, nodes: Sequence[Node]
) -> list[Path]:
    """Run the nodes. One that fails leaves no page, since the old one would mislead."""
    workflows = [Workflow(f"{node_name(node.participant or node.name)}_wf") for node in nodes]
    for workflow, node in zip(workflows, nodes, strict=True):
        workflow.add_nodes([node])
    try:
        outcome = runner.run(side_by_side(name, workflows), title)
    except OdfGlowError as error:
        for node in nodes:
            if node.interface.recall() is None:
                node.interface.receipt.withdraw()
        if runner.settings.reports_only:
            raise
        results.unreported = f"the results are complete, but a report is not: {error}"
        return []
    failed = {failure.participant: failure.reason for failure in outcome.failures}
    for node in nodes:
        if reason := failed.get(node.participant):
            node.interface.receipt.withdraw()
            results.failures.append(Failure(node.participant, f"only its report failed: {reason}"))
    return [path for report in outcome.of(Report) for path in report.files]
