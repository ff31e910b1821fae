"""Who takes part in a group test, and with which measures."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from bids_odfglow.errors import DataError, SettingsError
from bids_odfglow.io.formats.confounds import mean_framewise_displacement
from bids_odfglow.records.group import Contrast, Exclusion
from bids_odfglow.records.scans import Failure, Fits, Generated, ScanName
from bids_odfglow.records.template import MANIFOLDS, Measure
from bids_odfglow.settings import Settings
from bids_odfglow.stats.design import Permutations
from bids_odfglow.stats.multiplicity import ALPHA
from bids_odfglow.stats.variables import is_numeric
from bids_odfglow.steps.group.blocks import in_blocks
from bids_odfglow.steps.group.contrast import permutations_of, read_contrast, without
from bids_odfglow.steps.group.split_half import LEAST_DIRECTIONS, can_be_split

_MOST_NAMED = 10
_NO_HALVES = (
    f"There is no split-half agreement, which needs {LEAST_DIRECTIONS} directions "
    "in each half of every scan."
)


@dataclass(frozen=True)
class Cohort:
    """The members of a contrast, and their scans in the same order."""

    contrast: Contrast
    fits: tuple[Fits, ...]
    generated: tuple[Generated, ...]
    """Everyone's, or nobody's."""
    measures: tuple[Measure, ...]
    split_half: bool
    excluded: tuple[Exclusion, ...]
    notes: tuple[str, ...]


def choose_cohort(
    settings: Settings,
    fits: Iterable[Fits],
    generated: Iterable[Generated],
    failures: Iterable[Failure] = (),
) -> Cohort:
    """Every measure is tested on the same people, so a measure that some lack is left out."""
    fitted = {each.scan.name: each for each in fits}
    made = {each.fits.scan.name: each for each in generated}
    contrast, excluded = read_contrast(settings, fitted)
    motion = {} if settings.max_motion is None else _motion(contrast, fitted)
    failed = {failure.participant: f"failed: {failure.reason}" for failure in failures}
    excluded = [replace(e, reason=failed.get(e.participant, e.reason)) for e in excluded]

    def reason(name: ScanName) -> str | None:
        if name.participant in failed:
            return failed[name.participant]
        if made and name not in made:
            return "no generated ODF"
        if made and made[name].seen_in_training:
            return "the model was trained on this scan"
        if settings.max_motion is not None and motion.get(name, 0) > settings.max_motion:
            return f"mean framewise displacement above {settings.max_motion:g} mm"
        return None

    for member in contrast.members:
        if why := reason(member.name):
            excluded.append(Exclusion(member.name.participant, why))
    contrast = without(contrast, excluded)
    names = [member.name for member in contrast.members]
    short = [name for name in names if fitted[name].reference is None]
    contrast, differences = in_blocks(contrast, fitted, made)
    permutations = checked_permutations(settings, contrast, excluded)

    unmeasured = [name for name in names if motion and name not in motion]
    split_half = settings.split_half and not short and all(can_be_split(fitted[n]) for n in names)
    absent = {"reference": bool(short), "generated": not made}
    return Cohort(
        contrast,
        tuple(fitted[name] for name in names),
        tuple(made[name] for name in names if made),
        tuple(measure for measure in MANIFOLDS if not absent.get(measure)),
        split_half,
        tuple(sorted(excluded, key=lambda exclusion: exclusion.participant)),
        (
            *_describe(contrast, permutations),
            *differences,
            *_lacking(names, short, unmeasured),
            *[_NO_HALVES] * (settings.split_half and not split_half),
        ),
    )


def checked_permutations(
    settings: Settings, contrast: Contrast, excluded: Sequence[Exclusion]
) -> Permutations:
    """The contrast's permutations, or an error that also says who was left out."""
    try:
        if not contrast.members:
            raise DataError("nobody is left")
        return permutations_of(contrast, settings.permutations, settings.random_seed)
    except DataError as error:
        message = " ".join([f"cannot test {contrast.column}: {error}.", *_left_out(excluded)])
        raise DataError(message.removesuffix(".")) from error


def write_cohort(cohort: Cohort, folder: Path) -> Path:
    from bids_odfglow.io.formats.tables import write_tsv

    blank = dict.fromkeys(("scan", "value", "family", "block"))
    rows = {
        each.participant: {"included": "no", "reason": each.reason, **blank}
        for each in cohort.excluded
    }
    for m in cohort.contrast.members:
        known = dict(zip(blank, (str(m.name), m.value, m.family, m.block), strict=True))
        rows[m.name.participant] = {"included": "yes", "reason": None, **known}
    table = ({"participant_id": f"sub-{label}", **rows[label]} for label in sorted(rows))
    return write_tsv(folder / "cohort.tsv", table)


def _motion(contrast: Contrast, fitted: Mapping[ScanName, Fits]) -> dict[ScanName, float]:
    tables = {member.name: fitted[member.name].scan.confounds for member in contrast.members}
    means = {name: mean_framewise_displacement(path) for name, path in tables.items() if path}
    known = {name: mean for name, mean in means.items() if mean is not None}
    if tables and not known:
        raise SettingsError("--max-motion needs estimates of motion, and no scan has them")
    return known


def _describe(contrast: Contrast, permutations: Permutations) -> Iterator[str]:
    members, sizes = contrast.members, Counter(member.value for member in contrast.members)
    groups = " with ".join(f"{sizes[level]} {level}" for level in contrast.levels)
    what = f"compares {groups}" if groups else f"is continuous, over {len(members)} participants"
    count = len(permutations)
    how = f"all {count} permutations" if permutations.exact else f"{count - 1} permutations"
    yield f"The test of {contrast.column} {what}, by {how}."
    for index, name in enumerate(contrast.covariates):
        numeric = is_numeric(name, [member.covariates[index] for member in members])
        yield f"It adjusts for {name}, as {'a number' if numeric else 'categories'}."
    if (count_of_families := len({member.family for member in members})) < len(members):
        yield f"Labels are permuted within {count_of_families} families and between like ones."
        if not any(member.kind for member in members):
            yield (
                "The tables do not say who is a twin. If anyone is, p-values may be too small: "
                "name a column of zygosity with --family COLUMN TYPE."
            )
    if (least := len(permutations.repeats()) / count) >= ALPHA:
        yield f"No p-value can fall below {least:.2g}, so nothing can be significant at {ALPHA}."


def _left_out(excluded: Iterable[Exclusion]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for exclusion in excluded:
        by_reason[exclusion.reason].append(exclusion.participant)
    for reason, labels in by_reason.items():
        yield f"Left out ({reason}): {_listed(labels)}."


def _lacking(
    names: Sequence[ScanName], short: Sequence[ScanName], unmeasured: Sequence[ScanName]
) -> Iterator[str]:
    if len(short) == len(names):
        yield "All scans are short, so there is no reference ODF and no IoU."
    elif short:
        yield (
            "There is no reference test and no IoU, because some scans are short: "
            f"{_listed([name.participant for name in short])}. --exclude them to get both."
        )
    if unmeasured:
        labels = _listed([name.participant for name in unmeasured])
        yield f"Kept despite --max-motion, as their motion is unknown: {labels}."


def _listed(labels: Sequence[str]) -> str:
    more = len(labels) - _MOST_NAMED
    return ", ".join(f"sub-{x}" for x in labels[:_MOST_NAMED]) + f" and {more} more" * (more > 0)
