import json
import shutil
import signal

import pytest

from bids_odfglow.cli.app import main
from bids_odfglow.flow.training import Trainer
from bids_odfglow.io.files import content_hash
from bids_odfglow.io.formats.settings_files import read_settings
from bids_odfglow.models.recipe import Recipe
from bids_odfglow.pipeline.finished import finished_fits
from bids_odfglow.records.scans import ScanName
from bids_odfglow.simulate.cohort import simulate_cohort
from bids_odfglow.simulate.options import CohortSettings
from bids_odfglow.steps.model.train import train_model
from tests.outputs import results_in

SECRET = "not-for-the-output-folder"


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """One participant's fits, made with a work folder that holds a file of the user's."""
    folder = tmp_path_factory.mktemp("survival")
    bids, out, work = folder / "bids", folder / "out", folder / "work"
    simulate_cohort(bids, CohortSettings(participants=2, voxel_size=10))
    shutil.copytree(bids, folder / "before")
    work.mkdir()
    (work / "mine.txt").touch()
    options = "--participant-label 01 --correction none --model none --random-seed 7 --nprocs 1"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("A_TOKEN", SECRET)
        command = [str(bids), str(out), "participant", "-w", str(work), "--clean-workdir"]
        assert main([*command, *options.split(), "--skip-bids-validation"]) == 0
    return folder


def test_only_our_own_files_are_written_or_removed(study):
    assert results_in(study / "bids") == results_in(study / "before")
    assert [path.name for path in (study / "work").iterdir()] == ["mine.txt"]


def test_the_logs_say_how_the_results_were_made_and_keep_no_secret(study):
    (run,) = (study / "out" / "logs" / "runs").iterdir()
    record = json.loads((run / "provenance.json").read_text())
    assert "--random-seed 7" in record["Command"]
    assert record["Seed"] == read_settings(run / "settings.toml")["random_seed"] == 7
    assert {"bids-odfglow", "python", "torch", "nipype"} <= record["Versions"].keys()
    inputs = [*study.glob("bids/sub-01/dwi/*"), study / "bids" / "participants.tsv"]
    assert {str(path): content_hash(path) for path in inputs}.items() <= record[
        "InputSHA256"
    ].items()
    files = (path for path in (study / "out").rglob("*") if path.is_file())
    assert not any(SECRET.encode() in path.read_bytes() for path in files)


@pytest.mark.parametrize("damaged", [False, True], ids=["whole", "cut short"])
def test_training_resumes_after_sigterm_and_ends_with_the_same_model(
    study, tmp_path, monkeypatch, device, damaged
):
    fits = finished_fits(study / "out", ScanName("01"))
    advance, steps = Trainer.advance, []

    def train(name):
        recipe, folder = Recipe("default", None, 2, "rest", 0), tmp_path / name
        return content_hash(train_model((fits,), recipe, None, folder, folder, device).path)

    def advance_under_notice(trainer):
        steps.append(trainer.step)
        if steps == [0]:
            signal.raise_signal(signal.SIGTERM)
        advance(trainer)

    undisturbed = train("undisturbed")
    monkeypatch.setattr(Trainer, "advance", advance_under_notice)
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            train("resumed")
        (checkpoint,) = tmp_path.rglob("*.pt")
        checkpoint.write_bytes(checkpoint.read_bytes()[: 5000 if damaged else None])
        assert train("resumed") == undisturbed
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert steps == ([0, 0, 1] if damaged else [0, 1])
    assert not list(tmp_path.rglob("*.pt"))
