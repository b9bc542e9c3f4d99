"""Loads the library's TorchScript classes and ops, where torch has TorchScript.

Needed by torch 2.10 to 2.16. The last has these functions only in private modules.
"""

import ctypes
import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import torch

from .._native import extension

subclasses: Any = None
"""Of `torch.ScriptObject`, for the objects that eager calls return."""
_why_not: Exception | None = None

try:
    from torch.jit._async import fork, wait  # noqa: F401
    from torch.jit._freeze import freeze, optimize_for_inference  # noqa: F401
    from torch.jit._script import script  # noqa: F401
    from torch.jit._serialization import load, save  # noqa: F401
    from torch.jit._trace import _check_trace, trace  # noqa: F401

    _classes = torch.classes.dist_c10d
    # By its path, since under a sanitizer dlopen ignores the extension's RUNPATH.
    ctypes.CDLL(str(Path(extension.__file__).parent / "lib/libdist_c10d.so"))
    subclasses = extension.use_torchscript()
    _ = _classes.Work, torch.ops.dist_c10d.barrier
except (AttributeError, ImportError, OSError, RuntimeError) as error:
    _why_not = error
else:
    # `trace` runs its result once more, to check it. That must need no peers either.
    _tracing: Any = importlib.import_module("torch.jit._trace")
    _tracing._check_trace = lambda *args, **kwargs: extension.dry_run(
        lambda: _check_trace(*args, **kwargs)
    )

IS_AVAILABLE = _why_not is None


def rename_bare_groups(model: Any, renames: Mapping[str, str]) -> None:
    torch.ops._dist_c10d.rename_bare_groups(model._c, renames)


def refuse(name: str) -> NoReturn:
    """Says why the function of this name cannot run."""
    raise torch.distributed.DistError(
        f"[dist_c10d:Unavailable] {name} needs TorchScript, which does not work in torch "
        f"{torch.__version__} ({_why_not}). Eager calls, torch.compile and torch.export do not "
        "need it."
    ) from _why_not
