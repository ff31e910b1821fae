"""The pages, and the methods as Markdown and BibTeX.

The drawing code is imported inside the steps, since matplotlib and nilearn are slow to import and
a run whose pages are up to date needs neither.
"""

import logging
from pathlib import Path

from bids_odfglow.io.files import write_text
from bids_odfglow.records.group import GroupResult
from bids_odfglow.reports.methods import describe_methods
from bids_odfglow.reports.records import Choices, ParticipantResults, Report, StudyResults

# Without a writable HOME, matplotlib warns that it keeps its cache in a temporary folder.
logging.getLogger("matplotlib").setLevel(logging.ERROR)


def report_participant(participant: ParticipantResults, choices: Choices, out: Path) -> Report:
    from bids_odfglow.reports.participant import participant_page

    page = participant_page(participant, choices)
    return Report((write_text(out / f"sub-{participant.label}.html", page),))


def report_group(study: StudyResults, out: Path) -> Report:
    from bids_odfglow.reports.group import group_page

    return Report((write_text(out / "group.html", group_page(study)),))


def report_methods(
    participants: tuple[ParticipantResults, ...],
    choices: Choices,
    test: GroupResult | None,
    out: Path,
) -> Report:
    methods = describe_methods(participants, choices, test)
    texts = {"CITATION.md": methods.markdown(), "CITATION.bib": methods.bibtex()}
    return Report(tuple(write_text(out / "logs" / name, text) for name, text in texts.items()))
