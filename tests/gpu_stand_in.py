"""A pretended CUDA device, which computes on the CPU and refuses what a real one refuses.

It catches tensors and generators on the wrong device, and takes the code's GPU branches. It says
nothing of a real card's kernels, rounding or memory.
"""

import re
from concurrent.futures import Future
from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
_ANY_DEVICES = ("copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type")


@contextmanager
def pretended_gpu():
    with (
        patch("torch.Generator", _Generator),
        patch("torch.cuda.is_bf16_supported", lambda **_: False),
        patch("bids_odfglow.flow.training.ThreadPoolExecutor", _ThisThread),
        _Mode(),
    ):
        yield CUDA


class _Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.on_gpu = _names_gpu(device)
        return generator

    @property
    def device(self):
        return CUDA if self.on_gpu else torch.device("cpu")


class _ThisThread:
    """In place of a pool, in whose threads nothing would be pretended."""

    def __init__(self, _):
        pass

    def submit(self, function, *args):
        future = Future()
        future.set_result(function(*args))
        return future


class _Mode(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("device", "_parse_to", "__set__", *_ANY_DEVICES):
            return function(*args, **kwargs)
        if name == "__get__":
            return _attribute(function.__self__.__name__, function(*args), _on_gpu(args[0]))
        if name in ("to", "cpu", "cuda"):
            return _move(name, args, kwargs)

        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        on_gpu = any(map(_on_gpu, tensors))
        if kwargs.get("device") is not None:
            on_gpu, kwargs["device"] = _names_gpu(kwargs["device"]), "cpu"
        elif on_gpu:
            _check_devices(name, args, tensors)
        if kwargs.get("generator") and getattr(kwargs["generator"], "on_gpu", False) != on_gpu:
            raise RuntimeError(f"{name}: the generator is on another device")
        result = function(*args, **kwargs)
        if on_gpu and name == "as_tensor":
            result = result.clone()
        return tree_map_only(torch.Tensor, _mark, result) if on_gpu else result


def _check_devices(name, args, tensors):
    if name in ("numpy", "__array__"):
        raise TypeError("a tensor on the GPU cannot be converted to NumPy")
    if name in ("__getitem__", "__setitem__"):
        indices = [x for x in tree_leaves(args[1]) if getattr(x, "ndim", 0)]
        # Slices are copied across devices, and a GPU takes indices from the CPU.
        tensors = [args[0], *args[2:], *filter(_on_gpu, indices)] if indices else []
    on_cpu = [x for x in tensors if isinstance(x, torch.Tensor) and not _on_gpu(x)]
    # Arithmetic takes a lone number from the CPU.
    if name not in ("cat", "stack"):
        in_place = re.fullmatch("[a-z]+_", name)
        on_cpu = [x for x in on_cpu if x.ndim or (in_place and x is args[0])]
    if on_cpu and any(map(_on_gpu, tensors)):
        raise RuntimeError(f"{name}: the tensors are on two devices")


def _attribute(name, value, on_gpu):
    if not on_gpu:
        return value
    pretended = {"device": CUDA, "is_cuda": True, "is_cpu": False}
    return pretended.get(name, _mark(value) if isinstance(value, torch.Tensor) else value)


def _move(name, args, kwargs):
    tensor, *rest = args
    on_gpu, dtype, copy = name == "cuda", tensor.dtype, kwargs.pop("copy", False)
    if name == "to":
        device, dtype, *_ = torch._C._nn._parse_to(*rest, **kwargs)
        like = rest[0] if rest and isinstance(rest[0], torch.Tensor) else None
        on_gpu = _on_gpu(like) or _names_gpu(device) if device else _on_gpu(tensor)
    moved = tensor.to(dtype or tensor.dtype, copy=copy or on_gpu != _on_gpu(tensor))
    return _mark(moved) if on_gpu else moved


def _names_gpu(device):
    return str(device).startswith("cuda")


def _on_gpu(tensor):
    """The mark is on the storage, so that views share it."""
    return isinstance(tensor, torch.Tensor) and hasattr(tensor.untyped_storage(), "on_gpu")


def _mark(tensor):
    tensor.untyped_storage().on_gpu = True
    return tensor
