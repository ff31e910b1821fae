"""A long scan's generated ODFs beside the baselines, each against the scan's reference."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import Tensor

from bids_odfglow.diffusion import accuracy
from bids_odfglow.diffusion.odf import fit_csa
from bids_odfglow.diffusion.tensor import by_blocks
from bids_odfglow.geometry import odf
from bids_odfglow.io.formats.gradients import preprocessed_table
from bids_odfglow.io.formats.images import read_mask, read_voxels
from bids_odfglow.io.formats.tables import write_tsv
from bids_odfglow.records.scans import Accuracy, Fits, Generated, Score

METHODS = ("generated", "analytic", "uniform", "direct", "ridge", "population")

_DIRECT_ORDER = 4
_PEAK_VOXELS = 5000


class Scorer:
    """Scores predictions for the voxels of one long scan's mask."""

    def __init__(self, fits: Fits) -> None:
        assert fits.reference is not None, "only a long scan has a reference"
        self.mask = read_mask(fits.scan.mask)
        self.reference = read_voxels(fits.reference.path, self.mask)
        self.white = accuracy.white_matter(self.mask, read_voxels(fits.fa.path, self.mask)[:, 0])
        rows = self.white.nonzero()[:, 0]
        self._sampled = rows[:: len(rows) // _PEAK_VOXELS + 1]
        self._peaks = accuracy.peaks(self.reference[self._sampled])

    def score(
        self,
        method: str,
        odfs: Tensor,
        amplitudes_of: Callable[[Tensor], Tensor] = odf.amplitudes_of_odf,
        rows: Tensor | None = None,
    ) -> Score:
        """Score ODFs (voxels, count). `amplitudes_of(rows)` may give them without a band limit."""
        count = self.reference.shape[-1]

        def errors(block: Tensor) -> Tensor:
            truth, made = odf.amplitudes_of_odf(block[:, :count]), amplitudes_of(block[:, count:])
            return torch.column_stack(
                [odf.amplitude_distance(made, truth), accuracy.paper_error(made, truth)]
            )

        both = torch.cat([self.reference, odfs if rows is None else rows], -1)
        distance, paper_error = by_blocks(errors, both).unbind(-1)
        acc = accuracy.angular_correlation(odfs[self.white], self.reference[self.white])
        crossings = accuracy.crossing_errors(accuracy.peaks(odfs[self._sampled]), self._peaks)
        values = (distance[self.white], paper_error, acc, *crossings)
        return Score(method, *(value.nanmean().item() for value in values))


def evaluate_scan(generated: Generated) -> Accuracy:
    """The model, the tensor's own ODF, the uniform ODF and a direct fit to the short scan."""
    fits, scorer = generated.fits, Scorer(generated.fits)
    odfs = read_voxels(generated.odf.path, scorer.mask)
    tensors = read_voxels(fits.short_tensor.path, scorer.mask)
    analytic = by_blocks(lambda x: odf.odf_of_amplitudes(odf.analytic_amplitudes(x)), tensors)
    scores = (
        scorer.score("generated", odfs),
        scorer.score("analytic", analytic, odf.analytic_amplitudes, tensors),
        scorer.score("uniform", torch.full((len(odfs), 1), odf.UNIFORM_COEFFICIENT)),
        scorer.score("direct", _direct_fit(fits, scorer.mask)),
    )
    distance = odf.odf_distance(odfs[scorer.white], scorer.reference[scorer.white])
    radius = read_voxels(generated.uncertainty.path, scorer.mask)[scorer.white, 0]
    return Accuracy(fits.scan.name, scores, (distance <= radius).float().mean().item())


def _direct_fit(fits: Fits, mask: Tensor) -> Tensor:
    """CSA of order 4 on the short scan's b0s and its fullest shell."""
    table = preprocessed_table(fits.scan)[list(fits.short_volumes)]
    used = [*table.b0.nonzero()[0].tolist(), *max(table.shells(), key=len).tolist()]
    signal = read_voxels(fits.scan.dwi, mask, [fits.short_volumes[index] for index in used])
    return fit_csa(signal, table[used], _DIRECT_ORDER)


def write_accuracy(accuracies: Sequence[Accuracy], out: Path) -> Path:
    scores = [(each, score) for each in accuracies for score in each.scores]
    scores.sort(key=lambda pair: (str(pair[0].name), METHODS.index(pair[1].method)))
    rows = (
        {
            "participant_id": f"sub-{each.name.participant}",
            **asdict(score),
            "coverage": each.coverage if score.method == "generated" else None,
            "scan": str(each.name),
        }
        for each, score in scores
    )
    return write_tsv(out / "group" / "accuracy.tsv", rows)
