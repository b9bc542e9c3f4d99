"""Puts calls in graphs, as the ops of csrc/ops. Those carry a handle's name, rank and size."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling, is_exporting

from . import _baked, _eager
from ._errors import invalid
from ._handles import Expected, with_place
from ._torch_compat.export import keep_in_order

ops = torch.ops.dist_c10d_graph

_CHECKS = (ops.expect, ops.check_inputs, ops.check_gradients, ops.refuse_backward)
for _op in (ops.functional, ops.in_place, *_CHECKS):
    keep_in_order(_op.default)
torch.library.register_fake(ops.expect.default, lambda *_arguments: None)

Given = dict[str, Any]
"""A call's arguments, by their roles."""


class _Call(NamedTuple):
    """A definition, in a form that Dynamo can read."""

    name: str
    is_collective: bool
    is_one_way: bool
    is_cut: bool
    gives_sender: bool


def rule_for(name: str) -> Callable[[Expected, Given], Any] | None:
    """What records the function of this name, if anything does. It may return NotImplemented."""
    it = _eager.definitions["", name]
    if it.is_rank_query:
        return lambda group, given: _baked.answer(name, group, *given.values())
    call = _Call(it.call, it.is_collective, it.is_one_way, it.is_cut, _eager.gives_numbers(name))
    if it.is_functional:
        return functools.partial(_exchange if "counts" in it.roles else _functional, call)
    return functools.partial(_in_place, call) if it.is_in_place else None


def _op_and_peers(given: Given) -> list[Any]:
    peers = [given.get(role) for role in ("src", "group_src", "dst", "group_dst")]
    return [_eager.name_of_op(given.get("op", "sum")), *peers]


def _check_is_member(group: Expected) -> None:
    if group.is_inert:
        raise invalid(f"this process is no member of {group.name!r}")


def _functional(call: _Call, group: Expected, given: Given) -> Any:
    _check_is_member(group)
    if (
        call.is_collective
        and "src" in given
        and (given["src"] is None) == (given["group_src"] is None)
    ):
        raise invalid("give either src or group_src")
    # Graphs hold None for an empty list. torch 2.11 cannot trace bool() of run-time sizes.
    sent, received = given.get("split_sizes") or None, given.get("join_sizes") or None
    group = _baked.placed(group, rank=(sent is None) != (received is None), size=call.is_cut)
    sizes = {"split_sizes": sent, "join_sizes": received}
    return ops.functional(*functional_arguments(call.name, group, {**given, **sizes}))


def functional_arguments(name: str, group: Expected, given: Given) -> tuple[Any, ...]:
    return (
        *(group.name, group.rank, group.size, name, given["input"], *_op_and_peers(given)),
        *(given.get("split_dim", 0), given.get("split_sizes")),
        *(given.get("join_dim", 0), given.get("join_sizes")),
        *(0, "", group.shard_set),
    )


def _exchange(call: _Call, group: Expected, given: Given) -> Any:
    """The members first swap their counts, which give the sizes of the call itself."""
    _check_is_member(group)
    x, counts = given["input"], given["counts"]
    members = operator.index(counts.size(0))
    if group.size < 0:
        group = with_place(group, group.rank, members)
    # The counts sent come back too, so that nothing asserts on them before the call has.
    both = _new_values(
        call, group, [counts.new_empty(2, members)], [counts], {"number": x.size(0)}
    )[0]
    if members == 1:
        # A lone count would take on the tracer's assumption that x has at least two rows.
        sent = received = [x.size(0)]
    else:
        sent, received = both[0].tolist(), both[1].tolist()
    rows = _functional(call, group, {"input": x, "split_sizes": sent, "join_sizes": received})
    return rows, both[1].clone()


def _new_values(
    call: _Call, group: Expected, outputs: list[Tensor], inputs: list[Tensor], given: Given
) -> list[Tensor]:
    """What the in-place call would leave in its outputs."""
    return ops.in_place(
        *(group.name, group.rank, group.size, call.name),
        *([*outputs, *inputs] or [torch.empty(0)], len(outputs), *_op_and_peers(given)),
        *(
            given.get("number", 0),
            given.get("join_sizes") or None,
            given.get("split_sizes") or None,
        ),
        *(given.get("timeout", 0), group.shard_set, given.get("grad_mode", False)),
    )


def _flattened(tensors: Any) -> list[Tensor]:
    if isinstance(tensors, (list, tuple)):
        return [tensor for item in tensors for tensor in _flattened(item)]
    return [] if tensors is None else [tensors]


def _in_place(call: _Call, group: Expected, given: Given) -> Any:
    if given.get("async_op"):
        return NotImplemented
    if group.is_inert:
        return -1 if call.gives_sender else None
    outputs, inputs = _flattened(given.get("output")), _flattened(given.get("input"))
    if call.is_one_way and is_dynamo_compiling() and not is_exporting() and torch.is_grad_enabled():
        # A compiled graph runs without grad mode, so neither end could tell of a cut gradient.
        if any(x.requires_grad and not x.is_leaf for x in inputs):
            return NotImplemented
        given = {**given, "grad_mode": True}
    sender = given["src"] if call.gives_sender else None
    asks_sender = call.gives_sender and sender is None
    extra = [outputs[0].new_empty((), dtype=torch.int64)] if asks_sender else []
    values = _new_values(call, group, outputs + extra, inputs, given)
    # A value has a mark if it cuts a gradient, which only a parameter does not take on.
    takes_marks = [bool(inputs or not call.is_collective) and not x.requires_grad for x in outputs]
    for position, output in enumerate(outputs):
        # A new view knows of the marks that its base has just taken.
        (output.view_as(output) if takes_marks[position] else output.detach()).copy_(
            values[position]
        )
    return values[-1].item() if asks_sender else sender


def call_first(graph: torch.fx.Graph, op: Any, *arguments: Any) -> torch.fx.Node:
    first = next(node for node in graph.nodes if node.op != "placeholder")
    with graph.inserting_before(first):
        call = graph.call_function(op, arguments)
    call.meta["val"] = None
    return call


@contextlib.contextmanager
def beginning_with(
    program: torch.export.ExportedProgram, op: Any, *arguments: Any
) -> Iterator[None]:
    """Meanwhile the program calls the op first."""
    call = call_first(program.graph, op, *arguments)
    program.graph_module.recompile()
    try:
        yield
    finally:
        program.graph.erase_node(call)
        program.graph_module.recompile()


def _parts_of(module: torch.nn.Module) -> list[torch.fx.GraphModule]:
    return [part for part in module.modules() if isinstance(part, torch.fx.GraphModule)]


def nodes_of(module: torch.nn.Module) -> list[torch.fx.Node]:
    """With those of its branches and loops, which are modules within it."""
    return [node for part in _parts_of(module) for node in part.graph.nodes]


def recompile(module: torch.nn.Module) -> None:
    for part in _parts_of(module):
        part.recompile()
