"""How far each scan has come, judged by the same receipts that a run would consult."""

from functools import cache
from pathlib import Path
from typing import Literal

from bids_odfglow.pipeline.checks import Checked
from bids_odfglow.pipeline.engine.nodes import Context
from bids_odfglow.pipeline.engine.schedule import recall_steps
from bids_odfglow.pipeline.plan import Planned
from bids_odfglow.pipeline.run import work_folder
from bids_odfglow.pipeline.workflows.participant import init_fit_wf, init_generate_wf
from bids_odfglow.pipeline.workflows.report import has_current_page
from bids_odfglow.pipeline.workflows.train import init_train_wf, named_model
from bids_odfglow.records.scans import Fits, ScanName
from bids_odfglow.settings import Settings
from bids_odfglow.steps.report_inputs import FinishedResults

Stage = Literal["fit", "train", "generate", "report", "done", "failed"]


def next_stages(settings: Settings, checked: Checked) -> dict[ScanName, Stage]:
    """The first stage of each chosen scan that is missing or outdated. Nothing is computed."""
    plan, out = checked.plan, settings.output_dir
    failed = {failure.participant for failure in checked.failures}
    context = Context(out, work_folder(settings), checked.resources)
    holdings = FinishedResults(out, named_model(settings))

    @cache
    def fits_of(planned: Planned) -> Fits | None:
        if planned.name.participant in failed or not out.exists():
            return None
        draw = plan.draw(planned)
        fits: Fits | None = recall_steps(
            init_fit_wf(settings, context, planned, draw, checked.correction)
        )
        return fits

    @cache
    def model_of(fold: int | None) -> Path | None:
        if fold is None:
            return None if plan.cross_fitting else named_model(settings)
        # Training goes on without those whose fits failed.
        training = list(filter(None, map(fits_of, plan.training_scans(fold))))
        trained = recall_steps(init_train_wf(settings, context, {fold: training}))
        return trained.path if trained else None

    def stage(planned: Planned) -> Stage:
        label = planned.name.participant
        if (fits := fits_of(planned)) is None:
            return "failed" if label in failed else "fit"
        fold = plan.folds[label] if plan.cross_fitting else None
        model = model_of(fold)
        if model is None and fold is not None:
            return "train"
        if model and not recall_steps(init_generate_wf(settings, context, fits, model, fold)):
            return "generate"
        page = holdings.participant(label, [each.scan for each in plan.scans(label)])
        return "done" if has_current_page(settings, context, page) else "report"

    return {planned.name: stage(planned) for planned in plan.chosen}
