"""From the participants' tables and the settings to a design."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from bids_odfglow.errors import DataError, SettingsError
from bids_odfglow.records.group import Contrast, Exclusion, Member
from bids_odfglow.records.scans import ScanName
from bids_odfglow.settings import Settings
from bids_odfglow.stats.design import Permutations, make_design, relabel
from bids_odfglow.stats.variables import category, choose_levels, encode_covariate, encode_tested


def read_contrast(
    settings: Settings, scans: Iterable[ScanName]
) -> tuple[Contrast, list[Exclusion]]:
    """Those who have a scan and the values that the design needs, and why the others are out."""
    from bids_odfglow.io.formats.tables import as_level, column, families, read_participants

    table, names = read_participants(settings.bids_dir, settings.participants_file), list(scans)
    scanned = sorted({name.participant for name in names})
    needed = (settings.group_by, *settings.covariates)
    cells = {name: column(table, name).dropna().to_dict() for name in needed}
    values = cells[settings.group_by]
    unwanted = _unwanted(settings, {*table.index, *scanned})
    levels = choose_levels(
        settings.group_by,
        [values[label] for label in scanned if label in values and label not in unwanted],
        [as_level(settings.group_by, level) for level in settings.levels],
    )

    def reason(label: str) -> str | None:
        if label in unwanted:
            return "named by --exclude"
        if label not in scanned:
            return "no finished scan"
        if label not in table.index:
            return "not in the participants' table"
        if missing := [name for name in needed if label not in cells[name]]:
            return f"no value for {missing[0]}"
        if levels and category(values[label]) not in map(category, levels):
            return f"{settings.group_by} is neither {levels[0]} nor {levels[1]}"
        return None

    reasons = {label: reason(label) for label in sorted({*table.index, *scanned})}
    chosen = sorted((name for name in names if reasons[name.participant] is None), key=str)
    _check_one_scan_each(chosen)
    relatives = families(table, settings.family, [name.participant for name in chosen])
    kinds = [relatives["kind"]]
    if len(settings.family) < 2:
        # Identical twins must not trade places with other siblings, whether or not the user says.
        found = (name for name in table.columns if name.casefold().startswith("zygosity"))
        kinds += [table[name].fillna("") for name in found]
    spelling = {category(level): level for level in levels}
    members = tuple(
        Member(
            name,
            spelling.get(category(values[name.participant]), values[name.participant]),
            tuple(cells[covariate][name.participant] for covariate in settings.covariates),
            family,
            "/".join(filter(None, (category(kind[name.participant]) for kind in kinds))),
        )
        for name, family in zip(chosen, relatives["family"], strict=True)
    )
    excluded = [Exclusion(label, why) for label, why in reasons.items() if why]
    return Contrast(settings.group_by, levels, settings.covariates, members), excluded


def permutations_of(contrast: Contrast, count: int, seed: int) -> Permutations:
    """The same for every measure, since they depend on nothing else."""
    members = contrast.members
    for level in contrast.levels:
        if not any(member.value == level for member in members):
            raise DataError(f"nobody is left in the group {level}")
    design = make_design(
        encode_tested([member.value for member in members], contrast.levels),
        {
            name: encode_covariate(name, [member.covariates[index] for member in members])
            for index, name in enumerate(contrast.covariates)
        },
        blocks=[member.block for member in members],
        families=[member.family for member in members],
        kinds=[member.kind for member in members],
    )
    return relabel(design, count, seed)


def without(contrast: Contrast, excluded: Iterable[Exclusion]) -> Contrast:
    labels = {exclusion.participant for exclusion in excluded}
    kept = tuple(member for member in contrast.members if member.name.participant not in labels)
    return replace(contrast, members=kept)


def _unwanted(settings: Settings, known: set[str]) -> set[str]:
    labels = {label.removeprefix("sub-") for label in settings.exclude}
    for label in sorted(labels - known):
        if not (settings.bids_dir / f"sub-{label}").is_dir():
            raise SettingsError(f"--exclude names {label}, who is not in the dataset")
    return labels


def _check_one_scan_each(names: Sequence[ScanName]) -> None:
    first: dict[str, ScanName] = {}
    for name in names:
        if (other := first.setdefault(name.participant, name)) != name:
            option = "--bids-filter-file" if other.session == name.session else "--session-label"
            raise DataError(
                f"a group test takes one scan a participant, but there are {other} and {name}; "
                f"choose with {option}"
            )
