"""Writing a Nipype workflow as calls of steps."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from nipype import IdentityInterface, Node, Workflow
from nipype.interfaces.utility import Merge

from bids_odfglow.pipeline.engine.step import GpuUse, Step, StepNode


@dataclass(frozen=True)
class Port:
    """An output of a node, or a part of one."""

    node: Node
    field: str
    part: int | str | None = None

    def __getitem__(self, part: int | str) -> "Port":
        """An item or, as text for stock interfaces, the file at an attribute such as `fa.path`."""
        return Port(self.node, self.field, part)


class Graph:
    """Builds a workflow with an `inputnode` and an `outputnode`.

    Any input of a step may be a plain value or a `Port`. `graph[name]` is a port of the inputnode.
    """

    def __init__(
        self,
        name: str,
        inputs: Iterable[str],
        out: Path,
        work: Path | None = None,
        gpu: bool = False,
    ) -> None:
        self.out, self.gpu = out.absolute(), gpu
        self.work = (work or out / "work" / "odfglow").absolute()
        self._name, self._names = name, Counter[str]()
        self._inputnode = Node(IdentityInterface(list(inputs)), name="inputnode")
        self._links = defaultdict[tuple[Any, Any], list[Any]](list)

    def __getitem__(self, field: str) -> Port:
        return Port(self._inputnode, field)

    def step(
        self,
        function: Callable[..., object],
        *,
        name: str | None = None,
        owner: str | None = None,
        threads: int = 1,
        mem_gb: float = 1.0,
        gpu_use: GpuUse = "never",
        **inputs: object,
    ) -> Port:
        """The result of a step. See `Step` for the options."""
        name = name or function.__name__
        step = Step(function, self.out, self.work, name, owner, threads, gpu_use)
        step.inputs.use_gpu = self.gpu and gpu_use != "never"
        node = StepNode(step, name=self._unique(name), n_procs=threads, mem_gb=mem_gb)
        return Port(self._feed(node, inputs), "result")

    def gather(self, name: str, ports: Iterable[Port]) -> Port:
        inputs = {f"in{number}": port for number, port in enumerate(ports, 1)}
        node = Node(_Gather(len(inputs)), name=self._unique(name), run_without_submitting=True)
        return Port(self._feed(node, inputs), "out")

    def workflow(self, **outputs: Port) -> Workflow:
        self._feed(Node(IdentityInterface(list(outputs)), name="outputnode"), outputs)
        workflow = Workflow(identifier(self._name))
        # All at once, since each call looks through every node.
        workflow.connect([(*ends, fields) for ends, fields in self._links.items()])
        return workflow

    def _feed(self, node: Node, inputs: dict[str, Any]) -> Node:
        for field, value in inputs.items():
            if not isinstance(value, Port):
                setattr(node.inputs, field, value)
            elif value.part is None:
                self._links[value.node, node].append((value.field, field))
            else:
                self._links[value.node, node].append(((value.field, _PART, (value.part,)), field))
        return node

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        return identifier(name if self._names[name] == 1 else f"{name}__{self._names[name]}")


def given(workflow: Workflow, **inputs: object) -> Workflow:
    """A builder's workflow, with its inputnode filled in."""
    workflow.get_node("inputnode").inputs.trait_set(**inputs)
    return workflow


def identifier(text: str) -> str:
    """A name that both Nipype and Graphviz accept."""
    return re.sub(r"\W", lambda match: f"_{ord(match[0]):x}", text.replace("-", "_"), flags=re.A)


_PART = """def part_of(value, part):
    from operator import attrgetter
    return value[part] if isinstance(part, int) else str(attrgetter(part)(value))
"""


class _Gather(Merge):  # type: ignore[misc]
    def _run_interface(self, runtime: Any) -> Any:
        runtime.environ = {}
        return runtime
