import math
from dataclasses import replace
from pathlib import Path

import pytest

from bids_odfglow.errors import InputError
from bids_odfglow.io.derivatives.cache import Entry, Key, key_of
from bids_odfglow.io.files import write_text

FILES = tuple[Path, ...]


@pytest.fixture
def entry(tmp_path):
    return Entry(tmp_path, "study", "step")


def store(entry, then=lambda: None, **texts):
    def make():
        paths = tuple(write_text(entry.out / name, text) for name, text in texts.items())
        then()
        return paths

    return entry.store(key_of(entry.out, texts), make)


def held(entry):
    return {path.name: path.read_text() for path in entry.out.iterdir() if path.is_file()}


def test_a_nan_among_the_arguments_or_results_does_not_void_an_entry(entry):
    entry.store(key_of(entry.out, {"score": math.nan}), lambda: (math.nan, 0.1))
    missing, present = entry.load(key_of(entry.out, {"score": float("nan")}), tuple[float, float])
    assert (math.isnan(missing), present) == (True, 0.1)
    assert entry.load(key_of(entry.out, {"score": 0.0}), tuple[float, float]) is None


def test_another_revision_or_device_is_not_reused_but_can_be_read(entry):
    key = Key("same", revision=1, device="cuda bfloat16")
    entry.store(key, lambda: 7)
    assert entry.load(key, int) == 7
    assert entry.load(replace(key, revision=2), int) is None
    assert entry.load(replace(key, device="cuda float32"), int) is None
    assert entry.result(int) == 7


def test_an_entry_holds_no_argument(entry):
    entry.store(key_of(entry.out, {"ages": ["31.4159"]}), lambda: 1)
    assert "31.4159" not in entry.path.read_text()


def test_a_result_is_replaced_whole_or_not_at_all(entry):
    store(entry, a="1", b="1")
    with pytest.raises(ZeroDivisionError):
        store(entry, lambda: 1 / 0, a="2", c="2")
    assert held(entry) == {"a": "1", "b": "1"}
    assert len(entry.result(FILES)) == 2
    store(entry, a="3", c="3")
    assert held(entry) == {"a": "3", "c": "3"}


def test_files_of_a_job_that_died_among_its_renames_are_still_ours(entry, monkeypatch):
    store(entry, a="1", b="1")
    rename = Path.replace
    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", lambda x, to: 1 / 0 if to.name == "b" else rename(x, to))
        with pytest.raises(ZeroDivisionError):
            store(entry, a="2", b="2")
    assert (held(entry), entry.result(FILES)) == ({"a": "2", "b": "1"}, None)
    store(entry, a="3", b="3")
    assert held(entry) == {"a": "3", "b": "3"}


@pytest.mark.parametrize("name", ["a", "new"], ids=["edited", "never ours"])
def test_a_file_of_the_users_is_neither_replaced_nor_deleted(entry, name):
    store(entry, a="1", b="1")
    (entry.out / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name}: is not as bids-odfglow wrote it"):
        store(entry, b="2", a="2", new="2")
    assert held(entry) == {"a": "1", "b": "1", name: "mine"}
    entry.remove()
    assert held(entry) == {name: "mine"}
