"""Keeps the library's calls from being miscompiled by torch.compile and torch.export."""

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def _standing_in_for(function: Function, wrapper: Callable[..., Any]) -> Function:
    functools.update_wrapper(wrapper, function)
    # TorchScript compiles the function itself, and never sees the wrapper.
    wrapper.__prepare_scriptable__ = lambda: function  # type: ignore[attr-defined]
    return cast(Function, wrapper)


def outside_graphs(function: Function) -> Function:
    """Makes torch.compile break its graph and run `function` eagerly."""
    hidden = torch._disable_dynamo(function)

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        # Calling `hidden` imports Dynamo, which takes seconds; until then nothing is compiled.
        if torch.compiler.is_compiling() or "torch._dynamo" in sys.modules:
            return hidden(*args, **kwargs)
        return function(*args, **kwargs)

    return _standing_in_for(function, wrapper)


def compiled_as(traceable: Callable[..., Any]) -> Callable[[Function], Function]:
    """Puts `traceable` in the graph instead, unless an argument is a handle, which cannot be."""

    def decorate(function: Function) -> Function:
        eager = outside_graphs(function)

        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() and all(map(_is_plain, (*args, *kwargs.values()))):
                return traceable(*args, **kwargs)
            return eager(*args, **kwargs)

        return _standing_in_for(function, wrapper)

    return decorate


def _is_plain(argument: object) -> bool:
    return argument is None or isinstance(
        argument, (torch.Tensor, str, int, torch.SymInt, list, tuple)
    )
