"""The one rule for outdated results.

A result is outdated once anything that it was made from has changed or gone. It stays until its
replacement is whole. Meanwhile its page says why at the top, and so does a file in its folder.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from itertools import product
from pathlib import Path

from bids_odfglow.io.derivatives.cache import BANNER, Entry, Stored, changed, entries, is_result
from bids_odfglow.io.files import write_text

MARKER = "OUTDATED.txt"
CHANGE, FAILURE = "change", "failure"
"""The notes that say what happened outside OUT to a scan or column, and to a participant."""
LABELS = "labels"

_MOST_REASONS = 10
_ADVICE = "Run the level that made them again, which replaces them."


@dataclass(frozen=True)
class Labels:
    """The note of which cells of the participants' tables a test rests on. It holds no value."""

    tables: tuple[str, ...]
    columns: tuple[str, ...]
    participants: tuple[str, ...]
    checksum: str


def mark_outdated(out: Path, participants: Sequence[str] = ()) -> dict[str, list[str]]:
    """Mark what is outdated, unmark what no longer is, and give the reasons by page and folder.

    Of participants' own results, only those of the ones named are looked at, or else everyone's.
    """
    reasons, files = defaultdict[str, set[str]](set), defaultdict[str, list[str]](list)
    pages: dict[str, Entry] = {}
    for entry, name, found in _judged(out, participants):
        if name.endswith(".html"):
            pages[name], reasons[name] = entry, found
        elif found:
            reasons[_folder_of(name)] |= found
            files[_folder_of(name)].append(name)

    folders = [f"sub-{label}" for label in participants] or ["sub-*"]
    for pattern in (*folders, "models", "group", "group/*"):
        for marker in out.glob(f"{pattern}/{MARKER}"):
            if str(marker.parent.relative_to(out)) not in files:
                marker.unlink(missing_ok=True)
    for folder, outdated in files.items():
        lines = ["Outdated, because:", *_listed(reasons[folder]), "", _ADVICE, *sorted(outdated)]
        write_text(out / folder / MARKER, "\n".join(lines) + "\n")
    for page, entry in pages.items():
        # A participant's page also speaks for the files that it does not show.
        reasons[page] |= reasons[entry.owner]
        # A page in another encoding is one that the user has saved, and stays as it is.
        with entry.locked(), suppress(UnicodeDecodeError):
            _mark_page(out / page, _listed(reasons[page]))
    return {place: _listed(found) for place, found in sorted(reasons.items()) if found}


def entries_of(out: Path, participants: Sequence[str], step: str = "*") -> list[Entry]:
    """Those of the participants named, or else of all."""
    owners = [f"sub-{label}{rest}" for label in participants for rest in ("", "_*")] or ["sub-*"]
    return [entry for owner in owners for entry in entries(out, f"{owner}/{step}")]


def _judged(out: Path, participants: Sequence[str]) -> Iterator[tuple[Entry, str, set[str]]]:
    """Each result's entry and name, and the reasons for which it is outdated."""
    unsound = {name: why for entry, why in _noted(out) if why for name in entry.read().written}
    shared = entries(out, "study/*") + entries(out, "group-*/*")
    for entry in entries_of(out, participants) + shared:
        stored = entry.read()
        results = (
            x for x in stored.written if is_result(out, out / x) and not x.startswith("logs/")
        )
        names = [name for name in results if (out / name).exists()]
        found = set(_reasons(out, stored, unsound)) if names else set()
        for name in names:
            # The page of someone who failed is the one current thing about them.
            is_noted = name in unsound and not name.endswith(".html")
            yield entry, name, found | {unsound[name]} if is_noted else set(found)


def _noted(out: Path) -> Iterator[tuple[Entry, str | None]]:
    for note in entries(out, f"*/{CHANGE}"):
        yield from product(entries(out, f"{note.owner}/*"), [note.read().result])
    for note in entries(out, f"*/{FAILURE}"):
        yield from product(entries_of(out, [note.participant or ""]), [note.read().result])


def _reasons(out: Path, stored: Stored, unsound: Mapping[str, str]) -> Iterator[str]:
    sources = stored.key.sources
    yield from (unsound[name] for name in sources if name in unsound)
    for name in changed(out, sources):
        place = name if name.startswith("models/") else f"a file in {_folder_of(name)}"
        yield f"{place} has changed or gone"
    if stored.pending:
        yield "a run was stopped while it replaced them"


def _folder_of(name: str) -> str:
    """That of a participant, a column or the template, or else `models` or `group`."""
    parts = Path(name).parent.parts
    return str(Path(*parts[: 2 if name.startswith("group/") else 1]))


def _listed(reasons: Iterable[str]) -> list[str]:
    ordered = sorted(reasons)
    if len(ordered) > _MOST_REASONS:
        return [*ordered[:_MOST_REASONS], f"{len(ordered) - _MOST_REASONS} more such changes"]
    return ordered


def _mark_page(path: Path, reasons: Sequence[str]) -> None:
    """The page is not drawn again, as the files that it shows may be gone."""
    page = BANNER.sub("", path.read_bytes().decode())
    items = "".join(f"<li>{escape(reason)}</li>" for reason in reasons)
    banner = (
        '<section id="outdated" class="verdict failed" role="alert"><h1>Outdated</h1>'
        f"<p>These results are outdated, because:</p><ul>{items}</ul><p>{_ADVICE}</p></section>"
    )
    write_text(path, page.replace("<main>", f"<main>{banner}", 1) if reasons else page)
