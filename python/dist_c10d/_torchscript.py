"""Loads the library's TorchScript classes and ops, where torch has TorchScript."""

import importlib
from typing import Any, NoReturn

import torch

from ._native import extension as _core

_JIT_MODULES = ("_async", "_freeze", "_script", "_serialization", "_trace")


def _rehearse_the_check_of_traces() -> None:
    """`trace` runs its result once more, to check it. That must need no peers either."""
    tracing: Any = importlib.import_module("torch.jit._trace")
    check = tracing._check_trace
    tracing._check_trace = lambda *args, **kwargs: _core.rehearse(lambda: check(*args, **kwargs))


extension: Any = None
_why_not: Exception | None = None

try:
    for _module in _JIT_MODULES:
        importlib.import_module(f"torch.jit.{_module}")
    _classes = torch.classes.dist_c10d
    _loaded = importlib.import_module("._C_torchscript", __package__)
    _ = _classes.Work, torch.ops.dist_c10d.barrier
except (AttributeError, ImportError, RuntimeError) as error:
    _why_not = error
else:
    extension = _loaded
    _core.use_torchscript(extension.wrappings)
    _rehearse_the_check_of_traces()

IS_AVAILABLE = _why_not is None


def refuse(name: str) -> NoReturn:
    """Says why the function of this name cannot run."""
    raise torch.distributed.DistError(
        f"[dist_c10d:Unavailable] {name} needs TorchScript, which does not work in torch "
        f"{torch.__version__} ({_why_not}). Eager calls, torch.compile and torch.export do not "
        "need it."
    ) from _why_not
