"""Ranks and sizes that become constants of a graph, and what checks them when it runs.

torch.compile gets a guard, so it compiles again once the group has changed. An exported program
gets an op that raises WrongShard.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.compiler import is_dynamo_compiling, is_exporting

from . import _eager
from ._errors import invalid
from ._handles import Expected, with_place
from ._torch_compat import dynamo


@functools.cache
def _asking(question: str, *arguments: object) -> Callable[[], Any]:
    """One object for each question, so that Dynamo makes one guard of all its uses."""
    return functools.partial(_eager.bind(question), *arguments)


@dynamo.run_while_tracing
def _constant(under_dynamo: bool, question: str, name: str, *arguments: int) -> Any:
    ask = _asking(question, name, *arguments)
    answer = ask()
    if under_dynamo and not is_exporting():
        dynamo.guard(ask)
    return answer


def ask_live(question: str, name: str, *arguments: int) -> Any:
    # `index` makes a constant of a symbolic integer.
    return _constant(is_dynamo_compiling(), question, name, *map(operator.index, arguments))


def placed(group: Expected, *, rank: bool, size: bool) -> Expected:
    """The handle, expecting also the live group's rank or size, if asked to."""
    return with_place(
        group,
        ask_live("get_rank", group.name) if rank and group.rank < 0 else group.rank,
        ask_live("get_world_size", group.name) if size and group.size < 0 else group.size,
    )


def _expect(group: Expected, group_rank: int | None = None, global_rank: int | None = None) -> None:
    torch.ops.dist_c10d_graph.expect(group.name, group.rank, group.size, group_rank, global_rank)


def answer(question: str, group: Expected, *arguments: int) -> Any:
    """The answer to one of the questions in ranks.py."""
    asks_rank = question == "get_rank"
    if group.is_inert and not arguments:
        return [] if question == "get_process_group_ranks" else -1
    if group.is_inert:
        return NotImplemented
    group = placed(
        group, rank=asks_rank, size=question in ("get_world_size", "get_process_group_ranks")
    )
    if asks_rank or question == "get_world_size":
        _expect(group)
        return group.rank if asks_rank else group.size
    if question == "get_process_group_ranks":
        return [answer("get_global_rank", group, member) for member in range(group.size)]
    given = operator.index(arguments[0])
    found = ask_live(question, group.name, given)
    _expect(group, *((found, given) if question == "get_group_rank" else (given, found)))
    return found


def is_being_saved() -> bool:
    """Whether torch.export or make_fx is making a graph, which nothing will compile again."""
    return is_exporting() or (not is_dynamo_compiling() and dynamo.is_under_make_fx())


def refuse_to_save(what: str) -> NoReturn:
    raise invalid(
        f"a graph cannot check what {what} gives, and would keep it as "
        "a constant; use dist_c10d.get_rank and its kin, or pass the number in as a tensor"
    )


class WorldInGraph:
    """Stands in for what `world_info` returns."""

    @property
    def rank(self) -> Any:
        return answer("get_rank", Expected("world"))

    @property
    def size(self) -> Any:
        return answer("get_world_size", Expected("world"))

    def __getattr__(self, name: str) -> NoReturn:
        refuse_to_save(f"world_info().{name}")

    def __getitem__(self, position: int) -> NoReturn:
        refuse_to_save("world_info(), taken as a tuple,")
