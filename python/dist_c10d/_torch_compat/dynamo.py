"""Talks to Dynamo without importing it, which takes seconds and which torch.compiler's calls do.

Needed by torch 2.10 to 2.16.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.compiler import is_compiling

Function = TypeVar("Function", bound=Callable[..., Any])


def run_while_tracing(function: Function) -> Function:
    """torch.compiler.assume_constant_result."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def outside_graphs(function: Callable[..., Any]) -> Callable[..., Any]:
    """torch.compiler.disable."""

    @torch._disable_dynamo
    def hidden(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    def call(*args: Any, **kwargs: Any) -> Any:
        # Calling `hidden` imports Dynamo; until then nothing is compiled.
        if is_compiling() or "torch._dynamo" in sys.modules:
            return hidden(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def guard(ask: Callable[[], int]) -> None:
    """The graph that is being made is compiled again once `ask` gives another answer."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import CallFunctionNoArgsSource, GlobalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    name = InstructionTranslator.current_tx().output.install_global_by_id("dist_c10d", ask)
    answer = CallFunctionNoArgsSource(GlobalSource(name))
    install_guard(answer.make_guard(GuardBuilder.EQUALS_MATCH))


def tracing_mode(_handle: object) -> str:
    """torch.export leaves a "real" object alone, and Dynamo a "fake" one that it cannot flatten."""
    from torch._dynamo.symbolic_convert import tls  # Both have imported it.

    return "real" if getattr(tls, "current_tx", None) is None else "fake"


def is_under_make_fx() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
