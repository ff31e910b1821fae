"""The order in which a workflow's nodes run, and the passing of results between them.

`Workflow.run` copies the graph twice, and each node pickles its inputs, its results and the
environment. Here results stay in memory, and a step whose receipt holds is never started.
"""

from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Any, Protocol

from nipype import Node, Workflow
from nipype.pipeline.engine.utils import evaluate_connect_function

from bids_odfglow.io.derivatives.jobs import Job
from bids_odfglow.pipeline.engine.nodes import Step, Stop

_LOOK_AHEAD = 64


class Pool(Protocol):
    """Where steps run: local workers, or a cluster's jobs."""

    @property
    def is_full(self) -> bool: ...

    def start(self, node: Node) -> bool: ...

    def collect(self) -> list[tuple[Node, object]]: ...

    def close(self) -> None: ...


def run_steps(workflow: Workflow, pool: Pool, job: Job) -> Iterator[tuple[Node, object]]:
    """Each step as it ends, with its result or its `Stop`. What needs a stopped one is left out.

    The workflow is flattened and filled in where it stands, so it can be run only once.
    """
    graph, order = _flattened(workflow)
    order.prepare()
    waiting, running = deque[Node](), 0

    def pass_on(node: Node, outputs: dict[str, Any]) -> None:
        _fill_in(graph, node, outputs)
        order.done(node)

    while (ready := order.get_ready()) or waiting or running:
        for node in ready:
            if not isinstance(node.interface, Step):
                pass_on(node, node.interface.run().outputs.trait_get())
            elif (result := _recalled(node.interface)) is not None:
                pass_on(node, {"result": result})
                yield node, result
            else:
                node.base_dir, node.interface.job = str(job.scratch), job
                # A participant who is begun is finished first, so a time limit leaves whole ones.
                (waiting.appendleft if graph.in_degree(node) else waiting.append)(node)
        running += _start_what_fits(waiting, pool)
        for node, ending in pool.collect() if running and not ready else ():
            running -= 1
            if not isinstance(ending, Stop):
                pass_on(node, {"result": ending})
            yield node, ending


def recall_steps(workflow: Workflow) -> Any:
    """The last result of a chain of steps, or None unless every receipt holds. Nothing is run."""
    (graph, order), result = _flattened(workflow), None
    for node in order.static_order():
        if (result := _recalled(node.interface)) is None:
            break
        _fill_in(graph, node, {"result": result})
    return result


def _flattened(workflow: Workflow) -> tuple[Any, TopologicalSorter[Node]]:
    workflow._generate_flatgraph()
    graph = workflow._graph
    return graph, TopologicalSorter({node: graph.predecessors(node) for node in graph})


def _fill_in(graph: Any, node: Node, outputs: dict[str, Any]) -> None:
    """Set the inputs that are connected to a node's outputs."""
    for _, target, connections in graph.out_edges(node, data="connect"):
        for source, field in connections:
            setattr(target.inputs, field, _connected(outputs, source))


def _connected(outputs: dict[str, Any], source: str | tuple[str, str, Any]) -> Any:
    """An output, passed through the connection's function if it has one."""
    if isinstance(source, str):
        return outputs[source]
    name, function, arguments = source
    return evaluate_connect_function(function, arguments, outputs[name])


def _recalled(step: Step) -> object:
    # The worker meets the same error, and there it fails only this step.
    with suppress(OSError):
        return step.recall()
    return None


def _start_what_fits(waiting: deque[Node], pool: Pool) -> int:
    started, passed_over = 0, list[Node]()
    while waiting and not pool.is_full and len(passed_over) < _LOOK_AHEAD:
        node = waiting.popleft()
        if pool.start(node):
            started += 1
        else:
            passed_over.append(node)
    waiting.extendleft(reversed(passed_over))
    return started
