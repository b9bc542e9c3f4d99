"""TorchScript's entry points, on every version of torch.

torch 2.16 took these names out of `torch.jit`, and kept the functions. On earlier versions, each is
the very function that `torch.jit` has. Where torch has no TorchScript, each raises `Unavailable`.
"""

from collections.abc import Callable
from typing import NoReturn

from ._torch_compat import torchscript

__all__ = ["fork", "freeze", "load", "optimize_for_inference", "save", "script", "trace", "wait"]  # noqa: F405


def _refusing(name: str) -> Callable[..., NoReturn]:
    return lambda *_args, **_kwargs: torchscript.refuse(f"dist_c10d.jit.{name}")


if torchscript.IS_AVAILABLE:
    from ._torch_compat.torchscript import *  # noqa: F403
else:
    globals().update({name: _refusing(name) for name in __all__})
