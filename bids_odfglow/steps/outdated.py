"""Removing results that what lies beside them no longer supports."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from bids_odfglow.io.derivatives.receipts import Receipt
from bids_odfglow.records.scans import Generated, ScanName


def withdraw_generated(out: Path, name: ScanName) -> None:
    _generation(out, name).withdraw()


def withdraw_if_refitted(out: Path, name: ScanName) -> None:
    """Generated ODFs must not lie beside tensors that they were not made from."""
    if _generation(out, name).last_result(Generated) is None:
        withdraw_generated(out, name)


def withdraw_other_folds(out: Path, folds: Collection[int | None]) -> None:
    for path in (out / "models").glob("fold-*.safetensors"):
        fold = path.stem.removeprefix("fold-")
        if fold not in map(str, folds):
            for step in (f"train_fold_{fold}", f"ridge_{fold}"):
                Receipt(out, "study", step).withdraw()


@contextmanager
def dropping_summaries_on_change(out: Path, names: Iterable[ScanName]) -> Iterator[None]:
    """The study's tables of accuracy go if any of these scans' generated ODFs changes or goes."""
    receipts = [_generation(out, name).path for name in names]

    def state() -> list[bytes | None]:
        return [path.read_bytes() if path.exists() else None for path in receipts]

    before = state()
    try:
        yield
    finally:
        if any(old and old != new for old, new in zip(before, state(), strict=True)):
            for table in ("accuracy.tsv", "identity.tsv"):
                (out / "group" / table).unlink(missing_ok=True)


def _generation(out: Path, name: ScanName) -> Receipt:
    return Receipt(out, str(name), "generate_scan")
