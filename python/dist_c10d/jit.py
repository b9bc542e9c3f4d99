"""TorchScript's entry points, on every version of torch.

torch 2.16 took these names out of `torch.jit`, and kept the functions. `script` and `trace` also
take a model that calls torch.distributed, and the others are the very functions that torch has.
Where torch has no TorchScript, each raises `Unavailable`.
"""

import functools
from collections.abc import Callable
from typing import NoReturn

from ._torch_compat import torchscript
from .saving import intake

__all__ = ["fork", "freeze", "load", "optimize_for_inference", "save", "script", "trace", "wait"]


def _refusing(name: str) -> Callable[..., NoReturn]:
    return lambda *_args, **_kwargs: torchscript.refuse(f"dist_c10d.jit.{name}")


if torchscript.IS_AVAILABLE:
    from ._torch_compat.torchscript import fork, freeze, load, optimize_for_inference, save, wait

    script = functools.wraps(torchscript.script)(intake.script)
    trace = functools.wraps(torchscript.trace)(intake.trace)
else:
    globals().update({name: _refusing(name) for name in __all__})
