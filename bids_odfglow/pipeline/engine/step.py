"""Any step as a Nipype interface, and the node that looks it up in our cache."""

import inspect
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from traceback import format_exception
from typing import Any, Literal, Self, get_type_hints

import torch
from nipype import Node
from nipype.interfaces import base
from nipype.pipeline.engine.utils import save_resultfile
from threadpoolctl import threadpool_limits

from bids_odfglow.errors import OdfGlowError
from bids_odfglow.io.derivatives.cache import Entry, Key, Stored, changed, key_of
from bids_odfglow.io.derivatives.jobs import Job
from bids_odfglow.io.derivatives.outdated import mark_outdated
from bids_odfglow.io.files import explain, is_disk_full
from bids_odfglow.io.gpus import card_locks, occupying
from bids_odfglow.records.scans import ScanName
from bids_odfglow.steps.revisions import REVISIONS

GpuUse = Literal["never", "throughout", "in part"]
"""A step that uses a card in part takes one itself, with `occupying`."""

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(frozen=True)
class Stop:
    """Why a step has no result."""

    reason: str
    traceback: str = ""
    """Only of an error that the user cannot mend."""
    ends_run: bool = False
    """Whether every other step would fail in the same way."""

    @classmethod
    def of(cls, error: BaseException) -> Self:
        if isinstance(error, OdfGlowError | OSError):
            return cls(explain(error), ends_run=is_disk_full(error))
        if isinstance(error, torch.OutOfMemoryError):
            return cls("the GPU ran out of memory; ask for a larger one, or use --device cpu")
        if isinstance(error, MemoryError):
            return cls("memory ran out; give the job more")
        return cls(f"unexpected {type(error).__name__}", "".join(format_exception(error)))


class _Inputs(base.DynamicTraitedSpec):  # type: ignore[misc]
    # Nipype knows a GPU node by an input of this name.
    use_gpu = base.traits.Bool(False, usedefault=True)
    rests_on = base.traits.Any(None, usedefault=True)
    """The results that the step depends on, if its arguments name only working files."""

    def __deepcopy__(self, memo: object) -> Self:
        """Records are frozen, and Nipype would copy each of them six times."""
        twin = type(self)()
        twin.__dict__.update(self.__dict__)
        return twin

    def get_hashval(self, hash_method: str | None = None) -> tuple[list[str], str]:
        return [], "unused"


class _Outputs(base.TraitedSpec):  # type: ignore[misc]
    result = base.traits.Any()


@dataclass(eq=False)
class Step(base.SimpleInterface):  # type: ignore[misc]
    """Calls a function, whose parameters are the inputs, unless its result is in the cache.

    Parameters named `out`, `work`, `scratch` (the node's own folder) and `device` are filled in.
    """

    function: Callable[..., object]
    out: Path
    work: Path
    name: str
    owner: str | None = None
    """With `name`, it identifies the cache entry. By default, the first argument's scan."""
    threads: int = 1
    gpu_use: GpuUse = "never"
    any_device: bool = False
    """Whether a result from another device will do."""
    job: Job | None = None
    cards: int = 0
    """How many GPUs it shares with the job's other steps."""

    input_spec = _Inputs
    output_spec = _Outputs

    def __post_init__(self) -> None:
        super().__init__(resource_monitor=False)

    @property
    def arguments(self) -> dict[str, Any]:
        """Nipype gathers results in lists, and steps take tuples."""
        values = {name: getattr(self.inputs, name, base.Undefined) for name in self._parameters}
        defined = ((name, value) for name, value in values.items() if base.isdefined(value))
        return {name: tuple(value) if isinstance(value, list) else value for name, value in defined}

    @property
    def entry(self) -> Entry:
        owner = self.owner or next(iter(self.arguments.values()))
        while not isinstance(owner, str | ScanName):
            owner = next(getattr(owner, x) for x in ("name", "scan", "fits") if hasattr(owner, x))
        return Entry(self.out, str(owner), self.name)

    def load(self) -> object:
        """The cached result, or None."""
        if not self.entry.path.exists():
            return None
        key = self._key()
        key = replace(key, device=None) if self.any_device else key
        return self.entry.load(key, _signature(self.function)[1])

    @property
    def _parameters(self) -> tuple[str, ...]:
        return _signature(self.function)[0]

    def _key(self) -> Key:
        return replace(
            key_of(self.out, self.arguments, self.inputs.rests_on),
            revision=REVISIONS.get(self.function.__name__, 1),
            device=None if self.gpu_use == "never" else _arithmetic(self.inputs.use_gpu),
        )

    def _run_interface(self, runtime: Any) -> Any:
        # Nipype saves `runtime` in a file, and the environment may hold secrets.
        runtime.environ = {}
        try:
            with self.job.attending() if self.job else nullcontext():
                with self.entry.locked():
                    last, scratch = self.entry.read(), Path(runtime.cwd)
                    if (result := self.load()) is None:
                        # The key comes first, so that a file that changes meanwhile is read again.
                        key, call = self._key(), partial(self._call, scratch)
                        result = self.entry.store(key, call, scratch, self.work)
                self._mark_what_rested_on(last)
        except Exception as error:
            runtime.stop = Stop.of(error)
            raise
        self._results["result"] = result
        return runtime

    def _mark_what_rested_on(self, last: Stored) -> None:
        """As soon as a participant's images are replaced, since a killed run marks nothing."""
        label = self.entry.participant or ""
        images = {x: last.files[x] for x in last.written if x.startswith(f"sub-{label}/")}
        if changed(self.out, images):
            mark_outdated(self.out, [label])

    def _call(self, scratch: Path) -> object:
        device = torch.device("cuda" if self.inputs.use_gpu else "cpu")
        if self.job:
            card_locks.set(tuple(self.job.scratch / f"gpu{n}.lock" for n in range(self.cards)))
        torch.set_num_threads(self.threads)
        # For the libraries that the step has yet to load, and the programs that it starts.
        os.environ.update(dict.fromkeys(_THREAD_VARIABLES, str(self.threads)))
        holding = occupying(device) if self.gpu_use == "throughout" else nullcontext(device)
        with threadpool_limits(self.threads), holding as device:
            offered = {"out": self.out, "work": self.work, "scratch": scratch, "device": device}
            provided = {name: offered[name] for name in self._parameters if name in offered}
            return self.function(**self.arguments, **provided)


class StepNode(Node):  # type: ignore[misc]
    """Every plugin skips a node that is cached. Nipype's own cache would not see into OUT."""

    _found: bool | None = None

    def is_cached(self, rm_outdated: bool = False) -> tuple[bool, bool]:
        if self._found is None:
            self._found = False
            # The step meets the same error, and there it fails only this node.
            with suppress(OSError):
                self._get_inputs()
                if (result := self.interface.load()) is not None:
                    self._hand_on(result)
                    self._found = True
        return self._found, self._found

    def set_input(self, parameter: str, val: object) -> None:
        setattr(self.inputs, parameter, val)

    def _hand_on(self, result: object) -> None:
        Path(self.output_dir()).mkdir(parents=True, exist_ok=True)
        saved = base.InterfaceResult(Step, base.Bunch(), outputs=_Outputs(result=result))
        save_resultfile(saved, self.output_dir(), self.name, rebase=False)


@cache
def _signature(function: Callable[..., object]) -> tuple[tuple[str, ...], Any]:
    return tuple(inspect.signature(function).parameters), get_type_hints(function)["return"]


@cache
def _arithmetic(gpu: bool) -> str:
    """The device, and the precision of the networks on it."""
    if not gpu:
        return "cpu float32"
    # A process that only submits jobs has no card to ask.
    old = torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
    return "cuda float32" if old else "cuda bfloat16"
