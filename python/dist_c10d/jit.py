"""TorchScript's entry points, on every version of torch.

torch 2.16 took these names out of `torch.jit`, and kept the functions. On earlier versions, each is
the very function that `torch.jit` has. Where torch has no TorchScript, each raises `Unavailable`.
"""

from collections.abc import Callable
from typing import NoReturn

from . import _torchscript

__all__ = ["fork", "freeze", "load", "optimize_for_inference", "save", "script", "trace", "wait"]


def _refusing(name: str) -> Callable[..., NoReturn]:
    return lambda *_args, **_kwargs: _torchscript.refuse(f"dist_c10d.jit.{name}")


if _torchscript.IS_AVAILABLE:
    from torch.jit._async import fork, wait
    from torch.jit._freeze import freeze, optimize_for_inference
    from torch.jit._script import script
    from torch.jit._serialization import load, save
    from torch.jit._trace import trace
else:
    globals().update({name: _refusing(name) for name in __all__})
