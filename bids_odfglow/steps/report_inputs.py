"""What the output folder holds for the reports, read from the steps' receipts.

Pages are made from these and not from a run's own results, so they do not depend on which job
computed what.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from bids_odfglow.io.derivatives.receipts import Receipt, remembered_hash
from bids_odfglow.io.formats.images import read_header
from bids_odfglow.io.formats.models import PRETRAINED
from bids_odfglow.io.text import read_json
from bids_odfglow.records.scans import Accuracy, Fits, Generated, Scan
from bids_odfglow.reports.records import ParticipantResults, ScanResults, StudyResults
from bids_odfglow.steps.model.baselines import Baseline


class FinishedResults:
    def __init__(self, out: Path, named_model: Path | None) -> None:
        self.out, self.named_model = out, named_model

    def participant(self, label: str, scans: Sequence[Scan]) -> ParticipantResults:
        failures = self._failures(label).last_result(tuple[str, ...]) or ()
        found = {scan.name: self._scan(scan, sound=not failures) for scan in scans}
        unfitted = tuple(name for name, results in found.items() if results is None)
        return ParticipantResults(label, tuple(filter(None, found.values())), unfitted, failures)

    def study(self) -> StudyResults | None:
        """The last group test, if its files are as it left them."""
        study: StudyResults | None = self._study.last_result(StudyResults)
        return study

    def has_been_tested(self) -> bool:
        return self._study.path.exists()

    def keep_failures(self, label: str, reasons: tuple[str, ...]) -> None:
        """A step that fails leaves no receipt, and its page must still be rebuilt."""
        if reasons:
            self._failures(label).sign({}, reasons, None)
        else:
            self._failures(label).withdraw()

    def keep_study(self, study: StudyResults) -> StudyResults:
        """Record a group test, less its files in the work folder and the dataset, which may go."""
        test = replace(
            study.test,
            space=replace(study.test.space, normalized=()),
            tested=tuple(replace(each, findings=None) for each in study.test.tested),
        )
        participants = tuple(
            replace(each, scans=tuple(replace(scan, raw=None) for scan in each.scans))
            for each in study.participants
        )
        study = replace(study, test=test, participants=participants)
        # As arguments too, the files count as other steps', and this receipt never deletes them.
        self._study.sign({"study": study}, study, None)
        return study

    def _scan(self, scan: Scan, sound: bool) -> ScanResults | None:
        def receipt(step: str) -> Receipt:
            return Receipt(self.out, str(scan.name), step)

        if (fits := receipt("fit_scan").last_result(Fits)) is None:
            return None
        first = scan.runs[0]
        comparable = sound and fits.scan.correction != "none"
        comparable = (
            comparable and read_header(first.image).shape == read_header(fits.scan.dwi).shape
        )
        results = ScanResults(fits, first if comparable else None)
        generated = receipt("generate_scan").last_result(Generated)
        if generated is None or generated.fits != fits:
            return results
        # Scores have no files that could show them to be outdated, so their arguments must.
        own = receipt("evaluate_scan").recall({"generated": generated}, Accuracy)
        ridges = (
            receipt("evaluate_ridge").recall({"fits": fits, "baseline": ridge}, Accuracy)
            for ridge in self._ridges
        )
        scored = own is not None and not generated.seen_in_training
        accuracies = (own, *filter(None, ridges)) if scored else ()
        return replace(
            results, generated=generated, model_file=self._model(generated), accuracies=accuracies
        )

    def _model(self, generated: Generated) -> Path | None:
        digest = read_json(generated.odf.sidecar)["Model"]["SHA256"]
        own = self.out / "models" / f"fold-{generated.fold}.safetensors"
        files = (path for path in (own, self.named_model, PRETRAINED) if path and path.is_file())
        return next((path for path in files if remembered_hash(self.out, path) == digest), None)

    @cached_property
    def _ridges(self) -> list[Baseline]:
        paths = sorted(self._study.path.parent.glob("ridge_*.json"))
        found = (Receipt(self.out, "study", path.stem).last_result(Baseline) for path in paths)
        return list(filter(None, found))

    @property
    def _study(self) -> Receipt:
        return Receipt(self.out, "study", "last_test")

    def _failures(self, label: str) -> Receipt:
        return Receipt(self.out, f"sub-{label}", "failures")
