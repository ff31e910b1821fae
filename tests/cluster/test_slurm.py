import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from bids_odfglow.cli.app import main
from tests.cluster.study import CHECKOUT, QUICK, wait_for
from tests.commands import read_tsv
from tests.outputs import leftovers_in, results_in

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.needs("munged", "slurmctld", "slurmd", "sbatch"),
    pytest.mark.usefixtures("slurm"),
]
RECIPES = CHECKOUT / "workflows" / "slurm"
SMALL = ("--cpus", "1", "--mem", "4G", "--gres", "none", "--per-task", "2")


def submit(*arguments):
    command = [RECIPES / "submit.sh", *arguments, "--", *QUICK]
    return subprocess.run(command, capture_output=True, text=True, check=False)


def queue(fields="%A", states="pending,running,completing"):
    command = ["squeue", "--noheader", f"--format={fields}", f"--states={states}"]
    return subprocess.check_output(command, text=True).splitlines()


def to_do(submission):
    assert submission.returncode == 0, submission.stderr
    return dict(re.findall(r"^(\w+): (\d+) to do", submission.stdout, re.M))


def test_an_array_that_fails_in_part_ends_as_a_single_process_does(bids, expected, tmp_path):
    out = tmp_path / "the study's results"
    first = submit(*SMALL, "--fit-sbatch=--hold", bids, out)
    assert to_do(first) == {"fit": "4", "train": "2", "generate": "4", "group": "1"}
    assert "still in the queue" in submit(*SMALL, bids, out).stderr

    # One task of the fits dies, and so does training. Nothing may wait for ever, or go on.
    fit, train, *_ = (out / "logs" / "slurm" / "queued").read_text().split()
    subprocess.run(["scancel", f"{fit}_1", train], check=True)
    subprocess.run(["scontrol", "release", f"{fit}_0"], check=True)
    wait_for(lambda: not queue())
    assert sorted(path.name for path in out.glob("sub-*/")) == ["sub-01", "sub-02"]
    assert not list(out.glob("models/*.safetensors"))

    second = submit(*SMALL, bids, out)
    assert to_do(second) == {"fit": "2", "train": "2", "generate": "4", "group": "1"}
    wait_for(lambda: not queue())
    assert results_in(out) == expected
    assert not leftovers_in(out)
    third = submit(*SMALL, "--dry-run", bids, out)
    assert to_do(third) == {"fit": "0", "train": "0", "generate": "0", "group": "1"}
    next(out.glob("sub-02/dwi/*glow_param-odf*.nii.gz")).unlink()
    assert to_do(submit(*SMALL, "--dry-run", bids, out))["generate"] == "1"


def test_a_participant_who_cannot_be_read_does_not_hold_up_the_study(bids, tmp_path):
    broken, out = shutil.copytree(bids, tmp_path / "bids"), tmp_path / "out"
    (image,) = broken.glob("sub-03/dwi/*.nii.gz")
    image.write_bytes(image.read_bytes()[: image.stat().st_size // 2])
    to_do(submit(*SMALL, "--mem", "none", "--per-task", "4", "--no-group", broken, out))
    wait_for(lambda: not queue())
    generated = sorted(path.name[:6] for path in out.glob("sub-*/dwi/*glow_param-odf*.nii.gz"))
    assert generated == ["sub-01", "sub-02", "sub-04"]
    rows = read_tsv(out / "group" / "accuracy.tsv")
    assert [row["participant_id"] for row in rows if row["method"] == "ridge"] == generated


def test_a_dry_run_shows_the_sites_options_and_does_nothing(bids, tmp_path):
    site = ("--account=lab", "--partition", "short", "--gpu-partition", "gpu", "--dry-run")
    before = queue(states="all")
    printed = submit(*site, "--group-sbatch", "--mem=99G", bids, tmp_path / "out").stdout
    fit, train, generate, group = (set(x.split()) for x in re.findall(r"sbatch .*", printed))
    assert {"--account=lab", "--partition=short", "--array=0-3%200", "cpu"} <= fit & generate
    assert {"--partition=gpu", "--gres=gpu:1", "--dependency=afterany:FIT", "cuda"} <= train
    assert "--mem=99G" in group - generate
    assert queue(states="all") == before
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "requests"),
    [
        ("--mem none", []),
        ("--mem-per-cpu 2G", ["--mem-per-cpu=2G"]),
        ("--sbatch --mem-per-cpu=3G", ["--mem-per-cpu=3G"]),
    ],
)
def test_a_site_may_forbid_mem(bids, tmp_path, options, requests):
    commands = re.findall(
        r"sbatch .*", submit(*options.split(), "--dry-run", bids, tmp_path).stdout
    )
    assert [re.findall(r"--mem\S*", command) for command in commands] == [requests] * 4


def test_the_plugin_submits_only_what_is_missing_and_outlives_a_dead_job(
    bids, expected, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("A_TOKEN", "not-for-the-output-folder")
    out, plugin = tmp_path / "my out", tmp_path / "plugin.yml"
    plugin.write_text((RECIPES / "plugin.yml").read_text() + "  job_finished_timeout: 1\n")
    command = [str(bids), str(out), "participant", *QUICK, "--use-plugin", str(plugin), "-v"]
    command += ["--model", "none", "--participant-label", "01", "02"]

    def cancel_the_first_job():
        wait_for(queue)
        subprocess.run(["scancel", min(queue(), key=int)], check=True)

    with ThreadPoolExecutor() as pool:
        cancelling = pool.submit(cancel_the_first_job)
        assert main(command) == 1
        cancelling.result()
    assert len(re.findall(r"sub-0\d failed: job \d+ ended without", capsys.readouterr().err)) == 1

    before = set(queue("%A %j %c %m", "all"))
    assert main(command) == 0
    jobs = sorted(line.split()[1:] for line in set(queue("%A %j %c %m", "all")) - before)
    jobs = [job for job in jobs if not job[0].startswith("report")]
    assert [name.partition(".")[0] for name, *_ in jobs] == ["fit_scan", "preprocess_scan"]
    assert all(cpus == "1" and 1000 < int(memory[:-1]) < 2000 for _, cpus, memory in jobs)

    made = {name: digest for name, digest in results_in(out).items() if "/dwi/" in name}
    assert len(made) > 20
    assert made.items() <= expected.items()
    assert not list(out.rglob("*.pklz"))
    others = [path.read_bytes() for path in out.rglob("*") if path.is_file()]
    assert not any(b"not-for-the-output-folder" in content for content in others)


def test_a_job_that_slurm_refuses_is_one_line(bids, tmp_path, capsys):
    plugin = tmp_path / "plugin.yml"
    plugin.write_text("plugin: SLURM\nplugin_args: {sbatch_args: -p nowhere}")
    assert main([str(bids), str(tmp_path / "o"), "participant", f"--use-plugin={plugin}"]) == 1
    assert "invalid partition" in capsys.readouterr().err.splitlines()[-1]
