"""Comparing output folders, and finding what a dead job left in one."""

import html
import re

from bids_odfglow.io.files import content_hash


def results_in(out):
    """Each result's content hash. Logs name the run, and the description the way to the dataset."""
    return {
        str(name): content_hash(out / name)
        for name in sorted(path.relative_to(out) for path in out.rglob("*") if path.is_file())
        if name.parts[0] not in ("logs", "work", "dataset_description.json")
    }


def leftovers_in(out):
    return [*out.rglob(".partial-*"), *out.rglob("nodes-*"), *out.glob("logs/jobs/*/")]


def banner(page):
    """The text that marks a page as outdated, which must come first."""
    found = re.search(r'<main><section id="outdated"(.*?)</section>', page.read_text("utf-8"))
    return html.unescape(found[1]) if found else ""
