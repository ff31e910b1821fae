"""The three levels. Each first computes whatever it needs and does not find."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from bids_odfglow.io.derivatives.receipts import Receipt
from bids_odfglow.pipeline.checks import Checked
from bids_odfglow.pipeline.engine.runner import Outcome, Runner
from bids_odfglow.pipeline.plan import Planned
from bids_odfglow.pipeline.workflows.baselines import (
    BaselineFolds,
    init_population_wf,
    init_ridge_wf,
)
from bids_odfglow.pipeline.workflows.participant import init_fit_wf, init_generate_wf, side_by_side
from bids_odfglow.pipeline.workflows.train import init_train_wf, named_model, train_node
from bids_odfglow.records.group import GroupResult
from bids_odfglow.records.scans import (
    Accuracy,
    Failure,
    Fits,
    Generated,
    Identity,
    ScanName,
    Trained,
)
from bids_odfglow.records.template import CommonSpace
from bids_odfglow.steps import outdated
from bids_odfglow.steps.participant.evaluate import write_accuracy

_log = logging.getLogger(__name__)


@dataclass
class Results:
    """What a run has made or found so far."""

    fits: dict[ScanName, Fits] = field(default_factory=dict)
    """Of the chosen scans, and of any others that training needed."""
    models: list[Trained] = field(default_factory=list)
    generated: list[Generated] = field(default_factory=list)
    accuracies: list[Accuracy] = field(default_factory=list)
    waiting: list[ScanName] = field(default_factory=list)
    """Scans whose fold has no model yet."""
    group: GroupResult | None = None
    outdated_test: bool = False
    """Whether OUT holds a group test of files that have changed since."""
    identity: Identity | None = None
    failures: list[Failure] = field(default_factory=list)
    reports: tuple[Path, ...] = ()
    unreported: str = ""
    """Why the group's page or the methods could not be written."""


class Levels:
    def __init__(self, checked: Checked, runner: Runner) -> None:
        self.plan, self.correction, self.runner = checked.plan, checked.correction, runner
        self.settings, self.context = runner.settings, runner.context
        self.results = Results(failures=list(checked.failures))

    def participant(self) -> None:
        """Fit and generate. A job for single participants never trains, as each task would."""
        whole = not self.settings.participant_label
        self._fit_and_generate(may_train=whole)
        if whole:
            self._compare_with_baselines()

    def train(self) -> None:
        plan, fold = self.plan, self.settings.fold
        if fold is not None:
            self._settle_folds()
            scans = plan.training_scans(fold)
        elif self.settings.test_fraction is not None:
            scans = [planned for planned in plan.training_scans(0) if planned in plan.chosen]
        else:
            scans = [planned for planned in plan.chosen if planned.is_long]
        self._fit(scans)
        self._train({fold: scans})

    def group(self) -> None:
        from bids_odfglow.pipeline.group import run_group

        self._fit_and_generate(may_train=True)
        results = self.results
        fits = self._fitted(self.plan.chosen)
        if not fits:
            return
        self._compare_with_baselines()
        results.group = run_group(
            self.runner, self.plan.table, fits, results.generated, results.failures
        )
        results.failures += results.group.failures
        self._compare_across_participants(results.group.space)

    def _fit_and_generate(self, may_train: bool) -> None:
        plan, training = self.plan, dict[int | None, list[Planned]]()
        if plan.cross_fitting and may_train:
            self._settle_folds()
            folds = {plan.folds[planned.name.participant] for planned in plan.chosen}
            needed = sorted(fold for fold in folds if fold is not None)
            training = {fold: plan.training_scans(fold) for fold in needed}
        self._fit([*plan.chosen, *(planned for scans in training.values() for planned in scans)])
        if chosen := self._fitted(plan.chosen):
            self._train(training)
            with outdated.dropping_summaries_on_change(self.context.out, self.results.fits):
                self._generate(chosen)

    def _generate(self, scans: Sequence[Fits]) -> None:
        workflows = []
        for fits in scans:
            if choice := self._model_for(fits.scan.name):
                workflows.append(init_generate_wf(self.settings, self.context, fits, *choice))
            elif self.settings.model != "none":
                outdated.withdraw_generated(self.context.out, fits.scan.name)
        outcome = self._noted(self.runner.run(side_by_side("generate_wf", workflows), "Generating"))
        self.results.generated = outcome.of(Generated)
        seen = {each.fits.scan.name for each in self.results.generated if each.seen_in_training}
        self.results.accuracies = [each for each in outcome.of(Accuracy) if each.name not in seen]

    def _settle_folds(self) -> None:
        self.plan.write_folds()
        outdated.withdraw_other_folds(self.context.out, set(self.plan.folds.values()))

    def _fit(self, scans: Iterable[Planned]) -> None:
        failed, workflows = {failure.participant for failure in self.results.failures}, []
        for planned in {planned.name: planned for planned in scans}.values():
            if planned.name.participant in failed:
                continue
            draw = self.plan.draw(planned)
            workflows.append(
                init_fit_wf(self.settings, self.context, planned, draw, self.correction)
            )
        outcome = self.runner.run(side_by_side("fit_wf", workflows), "Correcting and fitting")
        self.results.fits = {fits.scan.name: fits for fits in self._noted(outcome).of(Fits)}
        with outdated.dropping_summaries_on_change(self.context.out, self.results.fits):
            for name in self.results.fits:
                outdated.withdraw_if_refitted(self.context.out, name)

    def _train(self, scans: dict[int | None, list[Planned]]) -> None:
        training = {fold: fits for fold, each in scans.items() if (fits := self._fitted(each))}
        for fold in scans.keys() - training.keys():
            _log.warning(
                "No long scan is left to train %s on.",
                "a model" if fold is None else f"fold {fold}",
            )
        workflow = init_train_wf(self.settings, self.context, training)
        self.results.models = self.runner.run(workflow, "Training").of(Trained)

    def _model_for(self, name: ScanName) -> tuple[Path, int | None] | None:
        if not self.plan.cross_fitting:
            path = named_model(self.settings)
            return None if path is None else (path, None)
        if any((self.context.out / "models").glob("fold-*.safetensors")):
            fold = self.plan.folds[name.participant]
            if fold is None:
                return None
            known = next((model for model in self.results.models if model.fold == fold), None)
            if model := known or self._recall_model(fold):
                self.results.models += [] if known else [model]
                return model.path, fold
        self.results.waiting.append(name)
        return None

    def _recall_model(self, fold: int) -> Trained | None:
        """A fold's model, if it was trained with these settings on the fits as they now are."""
        out = self.context.out
        last: Trained | None = Receipt(out, "study", f"train_fold_{fold}").last_result(Trained)
        # Whoever failed before training is missing from the model, whatever OUT holds of them.
        names = [x.name for x in self.plan.training_scans(fold) if last and x.name in last.scans]
        training = [Receipt(out, str(name), "fit_scan").last_result(Fits) for name in names]
        if not training or None in training:
            return None
        node = train_node(self.settings, self.context, training, fold)
        return last if node.interface.recall() else None

    def _compare_with_baselines(self) -> None:
        results = self.results
        workflow = init_ridge_wf(self.context, self._baseline_folds())
        outcome = self.runner.run(workflow, "Fitting baselines")
        results.accuracies += self._noted(outcome).of(Accuracy)
        if results.accuracies:
            write_accuracy(results.accuracies, self.context.out)

    def _compare_across_participants(self, space: CommonSpace) -> None:
        """The baseline and the check that need everyone in one space."""
        results = self.results
        workflow = init_population_wf(self.settings, self.context, space, self._baseline_folds())
        outcome = self._noted(self.runner.run(workflow, "Comparing participants"))
        results.identity = next(iter(outcome.of(Identity)), None)
        results.accuracies += outcome.of(Accuracy)
        if results.accuracies:
            write_accuracy(results.accuracies, self.context.out)

    def _baseline_folds(self) -> BaselineFolds:
        """Each fold's training scans and scored scans, so that baselines learn as the flow does."""
        scored = [
            self.results.fits[name]
            for name in dict.fromkeys(x.name for x in self.results.accuracies)
        ]
        folds: BaselineFolds = {}
        for fits in scored:
            if (fold := self.plan.folds[fits.scan.name.participant]) is not None:
                if fold not in folds:
                    folds[fold] = self._fitted(self.plan.training_scans(fold)), []
                folds[fold][1].append(fits)
        return {fold: pair for fold, pair in folds.items() if pair[0]}

    def _fitted(self, scans: Sequence[Planned]) -> list[Fits]:
        fits = self.results.fits
        return [fits[planned.name] for planned in scans if planned.name in fits]

    def _noted(self, outcome: Outcome) -> Outcome:
        self.results.failures += outcome.failures
        return outcome
