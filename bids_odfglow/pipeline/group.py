"""The group level: choose the cohort, bring it into one space, and test every measure."""

import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import pandas as pd

from bids_odfglow.errors import OdfGlowError
from bids_odfglow.io.derivatives.group import group_folder
from bids_odfglow.io.files import replacing
from bids_odfglow.pipeline.cohort import choose_cohort, write_cohort
from bids_odfglow.pipeline.engine.runner import Runner
from bids_odfglow.pipeline.workflows.group import (
    COLUMN_INPUTS,
    column_receipt,
    init_group_wf,
    withdraw_stale,
)
from bids_odfglow.records.group import GroupMeans, GroupResult, OverlapTables, Tested
from bids_odfglow.records.scans import Failure, Fits, Generated
from bids_odfglow.records.template import CommonSpace, Coverage, Registered, Template

_Record = TypeVar("_Record", Template, Coverage, Registered)


def run_group(
    runner: Runner,
    participants: pd.DataFrame,
    fits: Sequence[Fits],
    generated: Sequence[Generated] = (),
    failures: Sequence[Failure] = (),
) -> GroupResult:
    """Test the finished participants. Whoever fails here is left out, and the rest go on.

    `failures` are those of earlier levels, which the cohort's table gives as reasons.
    """
    settings, context, failed = runner.settings, runner.context, list[Failure]()
    while True:
        cohort = choose_cohort(settings, participants, fits, generated, (*failures, *failed))
        workflow = init_group_wf(settings, context, cohort, f"group_wf{len(failed) or ''}")
        withdraw_stale(settings, context, cohort, workflow)
        with cohort.staged(context.work):
            outcome = runner.run(workflow, "Comparing groups")
        if not outcome.failures:
            break
        if len({failure.participant for failure in outcome.failures}) == len(cohort.fits):
            raise OdfGlowError(outcome.failures[0].reason)
        failed += outcome.failures

    folder, [space] = group_folder(context.out, settings.group_by), outcome.of(CommonSpace)
    tested = sorted(outcome.of(Tested), key=lambda each: cohort.measures.index(each.measure))
    tables = next(iter(outcome.of(OverlapTables)), None)
    space = _kept_space(space, context.out / "group", folder)
    mask = _keep(space.coverage.mask, folder / "desc-analysis_mask.nii.gz")
    background = _keep(space.coverage.mean_fa, folder / "desc-mean_param-fa_dwimap.nii.gz")
    table = write_cohort(cohort, folder)
    grounds = table, mask, background, space.template, space.coverage, space.registered
    column_receipt(settings, context, COLUMN_INPUTS).sign({}, grounds, None)
    return GroupResult(
        folder=folder,
        contrast=cohort.contrast,
        excluded=cohort.excluded,
        cohort=table,
        space=space,
        mask=mask,
        tested=tuple(tested),
        means=tuple(outcome.of(GroupMeans)),
        iou=tables.iou if tables else None,
        iou_curve=tables.curve if tables else None,
        notes=(*cohort.notes, *space.template.notes, *space.coverage.notes, *_unusable(tested)),
        failures=tuple(failed),
    )


def _kept_space(space: CommonSpace, shared: Path, folder: Path) -> CommonSpace:
    """The column's own template and warps, which the next column's cohort cannot replace."""

    def kept(record: _Record) -> _Record:
        files = {name: path for name, path in vars(record).items() if isinstance(path, Path)}
        moved: dict[str, Any] = {
            name: _keep(path, folder / path.relative_to(shared)) for name, path in files.items()
        }
        return replace(record, **moved)

    return replace(
        space,
        template=kept(space.template),
        coverage=kept(space.coverage),
        registered=tuple(map(kept, space.registered)),
    )


def _keep(source: Path, target: Path) -> Path:
    """Files are replaced and never rewritten, so a hard link is a copy that takes no room."""
    if target.exists() and target.samefile(source):
        return target
    with replacing(target) as partial:
        try:
            partial.hardlink_to(source)
        except OSError:
            shutil.copyfile(source, partial)
    return target


def _unusable(tested: Sequence[Tested]) -> Iterator[str]:
    if counts := [f"{each.left_out} for {each.measure}" for each in tested if each.left_out]:
        yield f"Voxels left out as constant or not finite: {', '.join(counts)}."
