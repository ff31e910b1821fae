import pytest
from nipype import Workflow

from bids_odfglow.pipeline.engine.nodes import Context, step_node
from bids_odfglow.pipeline.engine.resources import Resources
from bids_odfglow.pipeline.engine.runner import running
from bids_odfglow.records.scans import ScanName
from bids_odfglow.settings import Settings
from tests.outputs import leftovers_in
from tests.toy_steps import Made, count_threads, echo, shout


def start(folder):
    out = folder / "out"
    settings = Settings(bids_dir=folder, output_dir=out, level="group", nprocs=1, device="cpu")
    return running(settings, Context(out, out / "work", Resources.of(settings)))


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with start(tmp_path_factory.mktemp("runner")) as runner:
        yield runner


def run(runner, **fates):
    """Each participant's source is shouted, and then echoed."""
    workflow, context = Workflow("wf"), runner.context
    for label, fate in fates.items():
        source, owner = runner.settings.bids_dir / label, ScanName(label)
        if not source.exists():
            source.write_text("hello")
        first = step_node(shout, context, name=f"a_{label}", owner=owner, source=source, fate=fate)
        second = step_node(echo, context, name=f"b_{label}", owner=owner)
        workflow.connect(first, "result", second, "made")
    return runner.run(workflow, "Shouting")


def test_each_kind_of_failure_stops_its_participant_alone_and_leaves_nothing(tmp_path):
    with start(tmp_path) as runner:
        outcome = run(runner, a="killed", b="refused", c="bug", d="well")
    out = tmp_path / "out"
    assert [made.path.name for made in outcome.of(Made)] == ["d.txt", "d.echo"]
    killed, refused, bug = (failure.reason for failure in outcome.failures)
    assert "killed, most often for lack of memory" in killed
    assert refused == "too quiet"
    (crash,) = (out / "logs" / "crashes").iterdir()
    assert str(crash) in bug
    assert "ZeroDivisionError: by mistake" in crash.read_text()
    assert [path.name for path in out.glob("*.txt")] == ["d.txt"]
    assert not leftovers_in(out)


def test_work_is_reused_only_while_inputs_settings_and_outputs_stand(runner):
    first = run(runner, e="well").of(Made)
    assert run(runner, e="well").of(Made) == first

    first[1].path.write_text("tampered")
    mended = run(runner, e="well").of(Made)
    assert (mended[0], mended[1].path.read_text()) == (first[0], "HELLO")

    (runner.settings.bids_dir / "e").write_text("jello")
    changed = run(runner, e="well").of(Made)
    assert changed[1].path.read_text() == "JELLO"
    assert run(runner, e="better").of(Made)[0].when > changed[0].when


def test_an_input_that_changes_during_its_step_is_read_again(runner):
    assert run(runner, f="overtaken").of(Made)[1].path.read_text() == "HELLO"
    assert run(runner, f="overtaken").of(Made)[1].path.read_text() == "NEWER"


def test_a_receipt_that_a_power_cut_emptied_only_costs_its_step(runner):
    first = run(runner, g="well").of(Made)
    (runner.context.out / "logs" / "receipts" / "sub-g" / "b_g.json").write_bytes(b"")
    second = run(runner, g="well").of(Made)
    assert (second[0], second[1].when > first[1].when) == (first[0], True)


@pytest.mark.parametrize("threads", [2, 1])
def test_every_library_keeps_to_the_nodes_threads(runner, threads):
    workflow = Workflow("wf")
    node = step_node(count_threads, runner.context, name=f"count_{threads}", threads=threads)
    workflow.add_nodes([node])
    (counts,) = runner.run(workflow, "Counting").results
    assert set(counts) == {threads}


def test_a_full_disk_ends_the_run_at_once_and_names_the_file(runner):
    with pytest.raises(OSError, match=r"out/[hi]\.txt: No space left on device; make room"):
        run(runner, h="full", i="full")
