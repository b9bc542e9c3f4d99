"""Decorators that send each of the package's calls through the door that suits its caller.

The decorated body names an op, and is what TorchScript compiles and traces. An eager call skips
it, and goes straight to the core. torch.compile and torch.export would miscompile both, so they get
a third form, or else break their graph.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

from . import _baked, _eager, _graph_ops, _handles

Scriptable = TypeVar("Scriptable", bound=_eager.Function)
Given = dict[str, Any]


def eager_call(scriptable: Scriptable) -> Scriptable:
    """For a call at which torch.compile breaks its graph."""
    return _with_doors(scriptable, scriptable.__name__, lambda _given: NotImplemented)


def rank_question(scriptable: Scriptable) -> Scriptable:
    """For a call that gives ranks or a size, which become constants of a graph."""
    name = scriptable.__name__

    def in_graph(given: Given) -> Any:
        group = _handles.read(given.pop("group", None))
        return _baked.answer(name, group, *given.values())

    return _with_doors(scriptable, name, in_graph)


def in_place_call(writes: str = "", reads: str = "") -> Callable[[Scriptable], Scriptable]:
    """For a call that goes into graphs if it blocks. Give the names of its tensor parameters."""

    def decorate(scriptable: Scriptable) -> Scriptable:
        name = scriptable.__name__

        def in_graph(given: Given) -> Any:
            if given.get("async_op"):
                return NotImplemented
            group = _handles.read(given.get("group"))
            if group.is_inert:
                return -1 if name == "recv" else None
            outputs, inputs = _flattened(given.get(writes)), _flattened(given.get(reads))
            return _graph_ops.in_place(group, name, outputs, inputs, given)

        return _with_doors(scriptable, name, in_graph)

    return decorate


def functional_call(traceable: _eager.Function) -> Callable[[Scriptable], Scriptable]:
    """For a call that puts `traceable` in the graph."""
    return lambda scriptable: _with_doors(
        scriptable, f"functional_{scriptable.__name__}", lambda given: traceable(**given)
    )


def _with_doors(scriptable: Scriptable, name: str, in_graph: Callable[[Given], Any]) -> Scriptable:
    """`in_graph` takes the arguments by name, and may decline with NotImplemented."""
    parameters = inspect.signature(scriptable).parameters
    names = tuple(parameters)
    required = tuple(n for n in names if parameters[n].default is inspect.Parameter.empty)

    def record(*args: Any, **kwargs: Any) -> Any:
        given = {**dict(zip(names, args)), **kwargs}  # noqa: B905 - the rest have defaults
        fits = (
            len(given) == len(args) + len(kwargs)
            and all(key in names for key in given)
            and all(key in given for key in required)
        )
        if "op" in given:
            given["op"] = _eager.name_of_op(given["op"])
        is_readable = fits and _handles.is_readable(given.get("group"))
        return in_graph(given) if is_readable else NotImplemented

    eager = _eager.bind(name, _outside_graphs(scriptable), record=record)
    outside_graphs = _outside_graphs(eager)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            return eager(*args, **kwargs)
        result = record(*args, **kwargs)
        return outside_graphs(*args, **kwargs) if result is NotImplemented else result

    return _standing_in_for(scriptable, call)


def _flattened(tensors: Any) -> list[torch.Tensor]:
    if isinstance(tensors, (list, tuple)):
        return [tensor for item in tensors for tensor in _flattened(item)]
    return [] if tensors is None else [tensors]


def _standing_in_for(scriptable: Scriptable, call: _eager.Function) -> Scriptable:
    # TorchScript compiles only Python functions, so the extension's cannot stand in themselves.
    functools.update_wrapper(call, scriptable)
    call.__prepare_scriptable__ = lambda: scriptable  # type: ignore[attr-defined]
    return cast(Scriptable, call)


def _outside_graphs(function: _eager.Function) -> _eager.Function:
    @torch._disable_dynamo
    def hidden(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Calling `hidden` imports Dynamo, which takes seconds; until then nothing is compiled.
        if is_compiling() or "torch._dynamo" in sys.modules:
            return hidden(*args, **kwargs)
        return function(*args, **kwargs)

    return call
