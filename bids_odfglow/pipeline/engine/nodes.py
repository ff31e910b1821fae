"""Any step as a Nipype node."""

import inspect
import os
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from traceback import format_exception
from typing import Any, Self, get_type_hints

import torch
from nipype import Node
from nipype.interfaces.base import (
    DynamicTraitedSpec,
    SimpleInterface,
    TraitedSpec,
    isdefined,
    traits,
)
from nipype.interfaces.io import add_traits
from threadpoolctl import threadpool_limits

from bids_odfglow.errors import OdfGlowError
from bids_odfglow.io.derivatives.jobs import Job
from bids_odfglow.io.derivatives.receipts import Receipt
from bids_odfglow.io.files import explain, is_disk_full
from bids_odfglow.pipeline.engine.resources import Resources
from bids_odfglow.records.scans import ScanName

_PROVIDED = ("out", "work", "scratch", "device")
_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Context:
    """What all nodes of a run share."""

    out: Path
    work: Path
    """For files that a later run may reuse, but that are not results."""
    resources: Resources


@dataclass(frozen=True)
class Stop:
    """Why a step has no result."""

    reason: str
    traceback: str = ""
    """Only of an error that the user cannot mend."""
    ends_run: bool = False
    """Whether every other step would fail in the same way."""

    @classmethod
    def of(cls, error: Exception) -> Self:
        if isinstance(error, OdfGlowError | OSError):
            return cls(explain(error), ends_run=is_disk_full(error))
        if isinstance(error, torch.OutOfMemoryError):
            return cls("the GPU ran out of memory; ask for a larger one, or use --device cpu")
        if isinstance(error, MemoryError):
            return cls("memory ran out; give the job more")
        return cls(f"unexpected {type(error).__name__}", "".join(format_exception(error)))


def step_node(
    step: Callable[..., object],
    context: Context,
    *,
    name: str | None = None,
    owner: ScanName | str = "study",
    threads: int = 1,
    mem_gb: float = 1.0,
    gpu: bool = False,
    **inputs: object,
) -> Node:
    """A node whose inputs are the step's parameters, and whose one output is `result`.

    Parameters named `out`, `work`, `scratch` (the node's own empty folder) and `device` are filled
    in here. `owner` and `name` together identify the step's receipt, so they must be unique.
    """
    name = name or step.__name__
    receipt = Receipt(context.out, str(owner), name)
    interface = Step(step, receipt, context.work, threads)
    interface.inputs.trait_set(use_gpu=gpu and context.resources.device == "cuda", **inputs)
    node = Node(interface, name=node_name(name), n_procs=threads, mem_gb=mem_gb)
    node.participant = owner.participant if isinstance(owner, ScanName) else None
    return node


def node_name(text: object) -> str:
    """A name that Nipype accepts for a node or workflow, and that differs where the texts do."""
    return re.sub(r"[^\w-]", lambda match: f"_{ord(match[0]):x}", str(text), flags=re.ASCII)


class _Inputs(DynamicTraitedSpec):  # type: ignore[misc]
    # Nipype knows a GPU node by an input of this name.
    use_gpu = traits.Bool(False, usedefault=True)


class _Outputs(TraitedSpec):  # type: ignore[misc]
    result = traits.Any()


class Step(SimpleInterface):  # type: ignore[misc]
    """Calls one step, unless its receipt shows that the result is already there."""

    input_spec = _Inputs
    output_spec = _Outputs
    # Nipype's own cache sees neither file contents nor the output folder.
    _always_run = True

    def __init__(
        self, step: Callable[..., object], receipt: Receipt, work: Path, threads: int
    ) -> None:
        super().__init__()
        self.step, self.receipt, self.work, self.threads = step, receipt, work, threads
        self.job: Job | None = None
        self.parameters = list(inspect.signature(step).parameters)
        add_traits(self.inputs, [name for name in self.parameters if name not in _PROVIDED])

    def recall(self) -> object:
        """The result that the receipt vouches for, or None."""
        return self.receipt.recall(self._arguments(), get_type_hints(self.step)["return"])

    def _arguments(self) -> dict[str, object]:
        """The inputs that are set. Nipype gathers results in lists, and steps take tuples."""
        return {
            name: tuple(value) if isinstance(value, list) else value
            for name in self.parameters
            if name not in _PROVIDED and isdefined(value := getattr(self.inputs, name))
        }

    def _run_interface(self, runtime: Any) -> Any:
        # A batch job saves `runtime` in a file, and the environment may hold secrets.
        runtime.environ = {}
        try:
            with self.job.attending() if self.job else nullcontext(), self.receipt.locked():
                result = self.recall()
                if result is None:
                    # Taken first, so that a file that changes meanwhile makes the result stale.
                    fingerprint = self.receipt.fingerprint(self._arguments())
                    result = self._call(Path(runtime.cwd))
                    self.receipt.sign(self._arguments(), result, fingerprint)
        except Exception as error:
            runtime.stop = Stop.of(error)
            raise
        self._results["result"] = result
        return runtime

    def _call(self, scratch: Path) -> object:
        device = torch.device("cuda" if self.inputs.use_gpu else "cpu")
        offered = dict(zip(_PROVIDED, (self.receipt.out, self.work, scratch, device), strict=True))
        provided = {name: value for name, value in offered.items() if name in self.parameters}
        torch.set_num_threads(self.threads)
        # For the libraries that the step has yet to load, and the programs that it starts.
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(self.threads)))
        try:
            with threadpool_limits(self.threads):
                return self.step(**self._arguments(), **provided)
        finally:
            torch.cuda.empty_cache()
