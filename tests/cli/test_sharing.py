"""What a whole study leaves in OUT, run as on a cluster that limits virtual memory."""

import gzip
import re
import subprocess
import sys
from pathlib import Path

import pytest

from bids_odfglow.simulate.cohort import simulate_cohort
from bids_odfglow.simulate.options import CohortSettings
from tests.commands import read_tsv

PEOPLE = range(1, 12)
INCOMES = [f"{(n * 7) % 11 + 20}.7318529" for n in PEOPLE]
FAMILIES = [f"Kowalczyk{99 - max(n, 2)}" for n in PEOPLE]
RESTRICTED = re.compile(rb"\d\d\.7318529|kowalczyk|never-smoked|quit-smoking", re.IGNORECASE)
OPTIONS = (
    "group --covariates income smoking --correction none --train-steps 1 --sloppy "
    "--permutations 50 --nprocs 1 --device cpu"
)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    """Cross-fitted, with two siblings and one participant who fails, under `ulimit -v` of 8 GB."""
    root = tmp_path_factory.mktemp("private-place")
    bids, out, table = root / "bids", root / "out", root / "restricted.csv"
    simulate_cohort(bids, CohortSettings(participants=len(PEOPLE), voxel_size=10))
    (bids / "sub-11" / "dwi" / "sub-11_dwi.bvec").write_text("1 2\n")
    smoking = ["never-smoked" if n % 3 else "quit-smoking" for n in PEOPLE]
    rows = zip(PEOPLE, INCOMES, smoking, FAMILIES, strict=True)
    lines = ["Subject,income,smoking,Family_ID", *(",".join(map(str, row)) for row in rows)]
    table.write_text("\n".join(lines))
    app = Path(sys.executable).with_name("bids-odfglow")
    limited = ["sh", "-c", 'ulimit -v 8000000 && exec "$@"', "sh", app, bids, out]
    arguments = [*OPTIONS.split(), "--participants-file", table]
    ran = subprocess.run([*limited, *arguments], capture_output=True, text=True)
    assert (out / "group.html").exists(), ran.stderr
    return root, out


def contents(out):
    """Each file's bytes. Images and Nipype's pickles are inflated."""
    for path in filter(Path.is_file, out.rglob("*")):
        content = path.read_bytes()
        inflated = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        yield path.relative_to(out), inflated


def test_names_are_checked_and_groups_tested_within_the_memory_limit(study):
    _, out = study
    included = [row["included"] for row in read_tsv(out / "group" / "sex" / "cohort.tsv")]
    assert included == ["yes"] * 10 + ["no"]


def test_no_covariate_value_or_family_id_is_anywhere_in_out(study):
    root, out = study
    assert RESTRICTED.search((root / "restricted.csv").read_bytes())
    assert [str(path) for path, content in contents(out) if RESTRICTED.search(content)] == []
    # The design matrix holds the covariates too, though not as text.
    assert not [*out.rglob("*permutations-*")]


@pytest.mark.parametrize("table", ["models/folds.tsv", "group/sex/cohort.tsv"])
def test_families_are_numbered(study, table):
    _, out = study
    assert [row["family"] for row in read_tsv(out / table)][:10] == list("1123456789")


def test_no_result_says_where_the_study_lies(study):
    root, out = study
    results = (pair for pair in contents(out) if pair[0].parts[0] not in ("logs", "work"))
    assert [str(path) for path, content in results if root.name.encode() in content] == []
    assert "sub-11/dwi/sub-11_dwi.bvec" in (out / "group" / "sex" / "cohort.tsv").read_text()
