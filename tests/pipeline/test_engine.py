import os
import subprocess
import sys
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
from nipype import Function, Node

from bids_odfglow.io.derivatives.cache import Entry
from bids_odfglow.io.derivatives.jobs import job_in
from bids_odfglow.pipeline.engine.graph import Graph
from bids_odfglow.pipeline.engine.resources import Resources
from bids_odfglow.pipeline.engine.runner import running
from bids_odfglow.settings import Settings
from bids_odfglow.simulate.cohort import simulate_cohort
from bids_odfglow.simulate.options import CohortSettings
from bids_odfglow.steps.revisions import REVISIONS
from tests.commands import runner_for
from tests.outputs import leftovers_in
from tests.toy_steps import Made, count_threads, echo, hold_a_card, shout

EXAMPLE = Path(__file__).parents[2] / "workflows" / "nipype" / "fit_and_reorient.py"


def settings_in(folder, **options):
    places = {"bids_dir": folder, "output_dir": folder / "out"}
    return Settings(**places, level="group", nprocs=1, device="cpu", **options)


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with runner_for(settings_in(tmp_path_factory.mktemp("runner"), write_graph=True)) as runner:
        yield runner


def shouting(runner, label, fate):
    """A participant's source is shouted, and then echoed."""
    source, owner = runner.settings.bids_dir / label, f"sub-{label}"
    if not source.exists():
        source.write_text("hello")
    graph = Graph(owner, ["none"], runner.settings.output_dir)
    made = graph.step(shout, name="first", owner=owner, source=source, fate=fate)
    return graph.workflow(echoed=graph.step(echo, name="second", owner=owner, made=made))


def run(runner, **fates):
    return runner.run("wf", "Shouting", [shouting(runner, *each) for each in fates.items()])


def test_each_kind_of_failure_stops_its_participant_alone_and_leaves_nothing(tmp_path):
    with runner_for(settings_in(tmp_path)) as runner:
        alone = run(runner, a="killed")
        endings = run(runner, b="refused", c="bug", d="well")
    out = tmp_path / "out"
    assert [made.path.name for made in endings.of(Made)] == ["d.txt", "d.echo"]
    killed, refused, bug = (failure.reason for failure in alone.failures + endings.failures)
    assert "killed, most often for lack of memory" in killed
    assert refused == "too quiet"
    (crash,) = (out / "logs" / "crashes").iterdir()
    assert str(crash) in bug
    assert "ZeroDivisionError: by mistake" in crash.read_text()
    assert [path.name for path in out.glob("*.txt")] == ["d.txt"]
    assert not leftovers_in(out)


def test_work_is_reused_only_while_inputs_settings_outputs_and_revision_stand(runner, monkeypatch):
    first = run(runner, e="well").of(Made)
    assert run(runner, e="well").of(Made) == first

    first[1].path.unlink()
    mended = run(runner, e="well").of(Made)
    assert (mended[0], mended[1].path.read_text()) == (first[0], "HELLO")

    (runner.settings.bids_dir / "e").write_text("jello")
    changed = run(runner, e="well").of(Made)
    assert changed[1].path.read_text() == "JELLO"
    assert run(runner, e="better").of(Made)[0].when > changed[0].when

    monkeypatch.setitem(REVISIONS, "echo", 2)
    assert len(runner.look_up([shouting(runner, "e", "better")]).of(Made)) == 1


def test_an_input_that_changes_during_its_step_is_read_again(runner):
    assert run(runner, f="overtaken").of(Made)[1].path.read_text() == "HELLO"
    assert run(runner, f="overtaken").of(Made)[1].path.read_text() == "NEWER"


def test_an_entry_that_a_power_cut_emptied_only_costs_its_step(runner):
    first = run(runner, g="well").of(Made)
    Entry(runner.settings.output_dir, "sub-g", "second").path.write_bytes(b"")
    second = run(runner, g="well").of(Made)
    assert (second[0], second[1].when > first[1].when) == (first[0], True)


@pytest.mark.parametrize("threads", [2, 1])
def test_every_library_keeps_to_the_nodes_threads(runner, threads):
    graph = Graph("counting", ["none"], runner.settings.output_dir)
    counts = graph.step(count_threads, owner=f"count_{threads}", threads=threads)
    (found,) = runner.run("wf", "Counting", [graph.workflow(counts=counts)]).of(tuple)
    assert set(found) == {threads}


def note_process(made, path):
    import os

    path.write_text(str(os.getpid()))


def test_a_stock_node_runs_in_a_worker_once_for_each_of_its_iterables(runner, tmp_path):
    workflow, paths = shouting(runner, "j", "well"), [tmp_path / "1", tmp_path / "2"]
    stock = Node(Function(function=note_process), name="stock", iterables=("path", paths))
    workflow.connect(workflow.get_node("outputnode"), "echoed", stock, "made")
    runner.run("wf", "Noting", [workflow])
    assert os.getpid() not in [int(path.read_text()) for path in paths]


@pytest.mark.needs("dot")
def test_graphviz_reads_the_graph_whatever_the_labels(runner):
    run(runner, **{"k+é": "well"})
    drawn = subprocess.check_output(["dot", "-Tplain", runner.job.out / "logs" / "wf.dot"])
    assert (drawn.count(b"\nnode "), drawn.count(b"\nedge ")) == (3, 2)


def test_another_plugin_gets_its_arguments_and_only_the_steps_that_are_missing(
    tmp_path, monkeypatch
):
    """Torque's commands, as stand-ins that run each job at once."""
    submit = f'echo "$@" >>{tmp_path}/submitted; for script; do :; done; sh $script >&2; echo 1.$$'
    for name, script in {"qsub": submit, "qstat": "echo Unknown Job Id >&2"}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    (tmp_path / "plugin.yml").write_text("plugin: PBS\nplugin_args: {qsub_args: -q long}")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(EXAMPLE.parents[2]))
    monkeypatch.setenv("LOGNAME", "ann")
    with runner_for(settings_in(tmp_path, use_plugin=tmp_path / "plugin.yml")) as runner:
        for _ in range(2):
            endings = run(runner, a="well")
    assert [made.path.read_text() for made in endings.of(Made)] == ["HELLO"] * 2
    assert (tmp_path / "submitted").read_text().count("-q long") == 2


def test_each_card_serves_one_step_at_a_time_and_all_cards_serve(tmp_path):
    settings, arrivals = settings_in(tmp_path), tmp_path / "arrivals"
    arrivals.mkdir()
    graph = Graph("cards", ["none"], settings.output_dir, gpu=True)
    steps = {
        f"step{n}": graph.step(hold_a_card, owner=f"o{n}", gpu_use=use, folder=arrivals)
        for n, use in enumerate(["throughout", "in part"] * 2)
    }
    resources = replace(Resources.of(settings), processors=3, device="cuda", cards=2)
    with job_in(settings.output_dir, settings.work) as job, running(settings, resources, job) as on:
        turns = sorted(on.run("wf", "Holding", [graph.workflow(**steps)]).of(tuple))
    assert (len(turns), {card for card, _, _ in turns}) == (4, {0, 1})
    assert all(one[2] <= other[1] for one, other in combinations(turns, 2) if one[0] == other[0])


def test_a_full_disk_ends_the_run_at_once_and_names_the_file(runner):
    with pytest.raises(OSError, match=r"out/[hi]\.txt: No space left on device; make room"):
        run(runner, h="full", i="full")


def test_the_example_joins_stock_nodes_to_a_builder(tmp_path):
    simulate_cohort(tmp_path / "bids", CohortSettings(participants=2, voxel_size=10))
    subprocess.run([sys.executable, EXAMPLE, tmp_path / "bids", tmp_path / "out"], check=True)
    for label in ("01", "02"):
        (fa,) = tmp_path.glob(f"out/sub-{label}/dwi/*param-fa_dwimap.nii.gz")
        (turned,) = tmp_path.glob(f"out/lps/**/sub-{label}*.nii.gz")
        assert nib.aff2axcodes(nib.load(turned).affine) == tuple("LPS")
        values = (nib.as_closest_canonical(nib.load(path)).get_fdata() for path in (fa, turned))
        assert np.array_equal(*values)
