"""Comparing output folders, and finding what a dead job left in one."""

from bids_odfglow.io.files import content_hash


def results_in(out):
    """Each result's content hash. Logs name the run, and so differ."""
    return {
        str(name): content_hash(out / name)
        for name in sorted(path.relative_to(out) for path in out.rglob("*") if path.is_file())
        if name.parts[0] not in ("logs", "work")
    }


def leftovers_in(out):
    return [*out.rglob(".partial-*"), *out.rglob("nodes-*"), *out.glob("logs/jobs/*/")]
