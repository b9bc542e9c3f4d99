"""Decorators that send each of the package's calls through the door that suits its caller.

The decorated body names an op, and is what TorchScript compiles and traces. An eager call skips
it, and goes straight to the core. torch.compile and torch.export see neither: they would
miscompile both.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling, is_dynamo_compiling, is_exporting

from . import _baked, _eager

Scriptable = TypeVar("Scriptable", bound=_eager.Function)


def eager_call(scriptable: Scriptable) -> Scriptable:
    """For a call at which torch.compile breaks its graph."""
    eager = _eager.bind(scriptable.__name__, _outside_graphs(scriptable))
    outside_graphs = _outside_graphs(eager)

    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return outside_graphs(*args, **kwargs)
        return eager(*args, **kwargs)

    return _standing_in_for(scriptable, call)


def rank_question(scriptable: Scriptable) -> Scriptable:
    """For an `eager_call` that gives ranks or a size, which export would bake into its program."""
    eager = _eager.bind(scriptable.__name__, _outside_graphs(scriptable))
    outside_graphs = _outside_graphs(eager)

    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_compiling():
            return eager(*args, **kwargs)
        answer = outside_graphs(*args, **kwargs)
        # Dynamo guards the answer itself, and an inert handle's is the same everywhere.
        if not is_dynamo_compiling() and is_exporting() and answer not in (-1, []):
            given = inspect.signature(scriptable).bind(*args, **kwargs).arguments
            group = given.pop("group", None)
            _baked.expect(scriptable.__name__, _name_of(group), list(given.values()), answer)
        return answer

    return _standing_in_for(scriptable, call)


def functional_call(traceable: _eager.Function) -> Callable[[Scriptable], Scriptable]:
    """For a call that puts `traceable` in the graph, unless its group is a handle."""

    def decorate(scriptable: Scriptable) -> Scriptable:
        eager = _eager.bind(f"functional_{scriptable.__name__}", _outside_graphs(scriptable))
        outside_graphs = _outside_graphs(eager)

        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_compiling():
                return eager(*args, **kwargs)
            if all(map(_is_plain, (*args, *kwargs.values()))):
                return traceable(*args, **kwargs)
            return outside_graphs(*args, **kwargs)

        return _standing_in_for(scriptable, call)

    return decorate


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


def _is_plain(argument: object) -> bool:
    return argument is None or isinstance(
        argument, (torch.Tensor, str, int, torch.SymInt, list, tuple)
    )


def _name_of(group: Any) -> Any:
    return group if _is_plain(group) else _eager.bind("name", None, "ProcessGroup")(group)
