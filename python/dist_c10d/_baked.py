"""Ranks and sizes that become constants of a graph, and what checks them when it runs.

torch.compile gets a guard, so it compiles again once the group has changed. An exported program
gets an op that raises WrongShard.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from . import _eager
from ._native import extension

_library = torch.library.Library("dist_c10d_traced", "FRAGMENT")
_ops = torch.ops.dist_c10d_traced


@functools.cache
def _asking(question: str, *arguments: object) -> Callable[[], Any]:
    """One object for each question, so that Dynamo makes one guard of all its uses."""
    return functools.partial(_eager.bind(question, None), *arguments)


def _as_list(answer: int | Sequence[int]) -> list[int]:
    return [answer] if isinstance(answer, int) else list(answer)


def _expect(question: str, group: str, arguments: list[int], answer: list[int]) -> None:
    if torch._guards.active_fake_mode():  # The program is being compiled, perhaps for another rank.
        return
    if (actual := _as_list(_asking(question, group, *arguments)())) != answer:
        raise torch.distributed.DistError(
            f'[dist_c10d:WrongShard] {question} on "{group}" gave {answer} when this program was '
            f"exported, but gives {actual} here"
        )


_library.define("expect(str question, str group, int[] arguments, int[] answer) -> ()")
_library.impl("expect", _expect, "CompositeImplicitAutograd")
torch.fx.node.has_side_effect(_ops.expect.default)


def expect(question: str, group: str | None, arguments: list[int], answer: int | list[int]) -> None:
    """Makes the program that is being exported check that `question` still has this answer."""
    _ops.expect(question, "world" if group is None else group, arguments, _as_list(answer))


def _guard(ask: Callable[[], int]) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import CallFunctionNoArgsSource, GlobalSource
    from torch._dynamo.symbolic_convert import InstructionTranslator

    name = InstructionTranslator.current_tx().output.install_global_by_id("dist_c10d", ask)
    answer = CallFunctionNoArgsSource(GlobalSource(name))
    install_guard(answer.make_guard(GuardBuilder.EQUALS_MATCH))


def _constant(under_dynamo: bool, question: str, group: str | None, *arguments: int) -> Any:
    import torch.distributed._functional_collectives  # noqa: F401 - the stock ops' shape rules

    extension.to_torch(group or "world")  # torch.distributed empties the registry at its end
    ask = _asking(question, group, *arguments)
    answer = ask()
    if under_dynamo and not is_exporting():
        _guard(ask)
    return answer


# What torch.compiler.assume_constant_result does, without importing Dynamo, which takes seconds.
_constant._dynamo_marked_constant = True  # type: ignore[attr-defined]


def place_in(group: str) -> tuple[int, int]:
    """The rank and the size. In an exported program, each call checks those that it depends on."""
    return (
        _constant(is_dynamo_compiling(), "get_rank", group),
        _constant(is_dynamo_compiling(), "get_world_size", group),
    )


def root_in(group: str | None, src: int | None, group_src: int | None) -> Any:
    """The source's group rank."""
    if src is not None and group_src is None:
        src = operator.index(src)  # Makes a constant of a symbolic one.
        root = _constant(is_dynamo_compiling(), "get_group_rank", group, src)
        expect("get_group_rank", group, [src], root)
        return root
    if src is None and group_src is not None:
        group_src = operator.index(group_src)
        _constant(is_dynamo_compiling(), "get_global_rank", group, group_src)  # It is a member.
        return group_src
    raise torch.distributed.DistError("[dist_c10d:InvalidArgument] give either src or group_src")
