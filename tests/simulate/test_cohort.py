"""Cohorts on disk."""

import csv
import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest

from bids_odfglow.errors import InputError, SettingsError
from bids_odfglow.geometry.harmonics import harmonics, spiral_directions
from bids_odfglow.simulate.anatomy import participant_anatomy
from bids_odfglow.simulate.cohort import simulate_cohort
from bids_odfglow.simulate.options import CohortSettings
from bids_odfglow.simulate.people import draw_people
from bids_odfglow.simulate.tissue import draw_tissue

SMALL = CohortSettings(
    participants=3, voxel_size=9, protocol="2x0,20x1000", short_share=0.3, families=True, snr=1000
)


@pytest.fixture(scope="module")
def cohort(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cohort")
    simulate_cohort(directory, SMALL)
    return directory


def contents(directory):
    return {p.relative_to(directory): p.read_bytes() for p in directory.rglob("*") if p.is_file()}


def rows(path, delimiter):
    return list(csv.DictReader(path.read_text().splitlines(), delimiter=delimiter))


def test_the_bids_validator_passes_it(cohort):
    validator = Path(sys.executable).with_name("bids-validator-deno")
    result = subprocess.run([validator, cohort], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout


def test_it_holds_the_people_and_protocols_asked_for(cohort):
    people = rows(cohort / "participants.tsv", "\t")
    assert [p["family_id"] for p in people] == ["family1", "family1", "family2"]
    assert people[0]["sex"] == people[1]["sex"] != people[2]["sex"]
    assert sorted(nib.load(p).shape[3] for p in cohort.glob("sub-*/dwi/*.nii.gz")) == [14, 22, 22]
    truth = json.loads((cohort / "derivatives/truth/truth.json").read_text())
    assert CohortSettings(**truth["Options"]) == SMALL


@pytest.mark.needs("dwi2tensor", "tensor2metric")
def test_mrtrix_finds_the_true_fibres(cohort, tmp_path):
    stem = cohort / "sub-01/dwi/sub-01_dwi"
    for command in (
        ["dwi2tensor", f"{stem}.nii.gz", "t.mif", "-fslgrad", f"{stem}.bvec", f"{stem}.bval"],
        ["tensor2metric", "t.mif", "-vector", "v.nii"],
    ):
        subprocess.run([*command, "-nthreads", "0", "-quiet"], cwd=tmp_path, check=True)
    image = nib.load(tmp_path / "v.nii")
    tissue = draw_tissue(
        participant_anatomy((0, 1, 0), (0, 2, 0), 0.9), image.shape[:3], image.affine
    )
    vectors = image.get_fdata()[tissue.head]
    fa = np.linalg.norm(vectors, axis=1)
    strong = (fa > 0.4) & (tissue.shares[:, 0] > 0.5).numpy()
    directions = spiral_directions(2000).float()
    peaks = directions[(tissue.fibres[strong] @ harmonics(directions, 10).T).argmax(1)].numpy()
    cosines = np.abs((peaks * vectors[strong]).sum(1)) / fa[strong]
    assert strong.sum() > 50
    assert np.median(cosines) > math.cos(math.radians(10))


def test_only_males_change_and_only_within_their_truth_mask(cohort, tmp_path):
    simulate_cohort(tmp_path, replace(SMALL, effect_size=0))
    for person in rows(cohort / "participants.tsv", "\t"):
        name = person["participant_id"]
        planted, null = (
            nib.load(root / name / "dwi" / f"{name}_dwi.nii.gz").get_fdata()
            for root in (cohort, tmp_path)
        )
        difference = np.square(planted - null).sum(-1)
        mask = nib.load(cohort / f"derivatives/truth/{name}/dwi/{name}_desc-effect_mask.nii.gz")
        if person["sex"] == "F":
            assert not difference.any()
        else:
            assert difference[mask.get_fdata() > 0].sum() > 0.8 * difference.sum()


def test_a_rerun_finishes_the_cohort_and_keeps_what_is_there(cohort):
    (cohort / "participants.json").write_text((cohort / "participants.json").read_text() + "\n")
    before = contents(cohort)
    (cohort / "sub-02/dwi/sub-02_dwi.nii.gz").unlink()
    simulate_cohort(cohort, SMALL)
    assert contents(cohort) == before


def test_a_folder_that_holds_anything_else_is_refused(cohort, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(cohort), contents(tmp_path)
    for directory in (cohort, tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(InputError, match="name an empty folder"):
            simulate_cohort(directory, replace(SMALL, seed=1))
    assert (contents(cohort), contents(tmp_path)) == before


def test_hcps_layout_has_hcps_files_and_tables(data, tmp_path):
    simulate_cohort(tmp_path, replace(SMALL, participants=1, layout="hcp"))
    listed = {line.split("/", 1)[1] for line in (data / "layouts/hcp.txt").read_text().split()}
    assert {path.as_posix() for path in contents(tmp_path / "900001")} == listed
    (public,), (restricted,) = (rows(tmp_path / f"{n}restricted.csv", ",") for n in ("un", ""))
    assert public["Subject"] == restricted["Subject"] == "900001"
    assert public["Gender"] in ("F", "M")
    assert restricted["ZygosityGT"] == "MZ"


@pytest.mark.parametrize("families", [False, True])
def test_the_sexes_are_balanced(families):
    for seed in range(10):
        people = draw_people(CohortSettings(participants=40, families=families, seed=seed))
        assert abs(sum(person.male for person in people) - 20) <= families


@pytest.mark.parametrize(
    "bad",
    [
        {"participants": 0},
        {"voxel_size": math.nan},
        {"short_share": 30},
        {"snr": 0},
        {"effect": "size"},
        {"effect_size": 30},
        {"effect_size": 2},
        {"layout": "flat"},
        {"seed": -1},
        {"protocol": "long"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(bad):
    with pytest.raises(SettingsError, match="--" + next(iter(bad)).replace("_", "-")):
        CohortSettings(**bad)


def test_the_options_import_nothing_heavy():
    check = "import sys, bids_odfglow.simulate.options; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0
