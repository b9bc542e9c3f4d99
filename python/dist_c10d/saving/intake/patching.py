"""Replaces objects, for a while, under the names by which a model may know them."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import torch
from torch import nn

from ..._torch_compat import c10d

Substitute = Callable[[Any], Any]
"""Gives what replaces a value, or None to leave it."""


def modules_of(model: Any) -> list[nn.Module]:
    """The model may be a module, a method of one, or a function."""
    owner = getattr(model, "__self__", model)
    return list(owner.modules()) if isinstance(owner, nn.Module) else []


def _is_open(name: str, module: object) -> bool:
    """torch's own code must go on finding the real things."""
    if not issubclass(type(module), ModuleType):
        return False
    return name in c10d.PUBLIC_MODULES or name.partition(".")[0] not in (
        torch.__name__,
        "dist_c10d",
    )


def namespaces_of(model: Any) -> list[Any]:
    """All Python modules, so that `from torch.distributed import all_reduce` counts too, and the
    model's own."""
    imported = [module for name, module in list(sys.modules.items()) if _is_open(name, module)]
    return [*imported, *modules_of(model)]


@contextlib.contextmanager
def replaced(owners: Iterable[Any], substitute: Substitute) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for owner in owners:
            names: dict[str, Any] = owner.__dict__
            for name, value in list(names.items()):
                if (replacement := substitute(value)) is not None:
                    names[name] = replacement
                    undo.callback(names.__setitem__, name, value)
        yield


def pairs(module: ModuleType, table: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """What the module has under the table's names, each with the table's entry."""
    return [
        (getattr(module, name), entry)
        for names, entry in table.items()
        for name in names.split()
        if hasattr(module, name)
    ]


def by_identity(replacements: Iterable[tuple[Any, Any]]) -> Substitute:
    table = {id(original): replacement for original, replacement in replacements}
    return lambda value: table.get(id(value))
