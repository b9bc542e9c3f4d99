"""Decorators that send each of the package's calls through the door that suits its caller.

The decorated body names an op, and is what TorchScript compiles and traces. An eager call skips
it, and goes straight to the core. torch.compile and torch.export would miscompile both, so they get
a third form, or else break their graph. The call's declaration in the core says which.
"""

import functools
from typing import Any, TypeVar, cast

from torch.compiler import is_compiling

from . import _eager, _graphs, _handles
from ._torch_compat.dynamo import outside_graphs

Scriptable = TypeVar("Scriptable", bound=_eager.Function)


def core_call(scriptable: Scriptable) -> Scriptable:
    return _with_doors(scriptable, scriptable.__name__)


def functional_call(scriptable: Scriptable) -> Scriptable:
    return _with_doors(scriptable, f"functional_{scriptable.__name__}")


def _with_doors(scriptable: Scriptable, name: str) -> Scriptable:
    parameters = list(_eager.parameters(name))
    names = tuple(parameter.name for parameter in parameters)
    defaults = {parameter.name: value for parameter in parameters for value in parameter.defaults}
    roles = tuple(_eager.definitions["", name].roles) or names
    in_graph = _graphs.rule_for(name)

    def record(*args: Any, **kwargs: Any) -> Any:
        given = {**defaults, **dict(zip(names, args)), **kwargs}  # noqa: B905
        fits = len(args) <= len(given) == len(names) and all(
            key in names[len(args) :] for key in kwargs
        )
        if in_graph is None or not fits or not _handles.is_readable(given["group"]):
            return NotImplemented
        by_role = {role: given[key] for role, key in zip(roles, names)}  # noqa: B905
        return in_graph(_handles.read(by_role.pop("group")), by_role)

    eager = _eager.bind(name, outside_graphs(scriptable), record=record)
    uncompiled = outside_graphs(eager)

    # TorchScript compiles only Python functions, so the extension's cannot stand in themselves.
    @functools.wraps(scriptable)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            return eager(*args, **kwargs)
        result = record(*args, **kwargs)
        return uncompiled(*args, **kwargs) if result is NotImplemented else result

    call.__prepare_scriptable__ = lambda: scriptable  # type: ignore[attr-defined]
    # The package takes its calls from their modules with `import *`.
    scriptable.__globals__.setdefault("__all__", []).append(scriptable.__name__)
    return cast(Scriptable, call)
