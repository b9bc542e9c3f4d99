"""The ops of csrc/ops, which carry a handle's name, rank and size through compiled graphs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from . import _inductor, _regions
from ._handles import Expected

NAMESPACE = "dist_c10d_graph"

_ops = getattr(torch.ops, NAMESPACE)
check_inputs = _ops.check_inputs.default

# No pass of torch.compile or AOTInductor may drop, merge or reorder these.
for _op in (_ops.functional.default, _ops.in_place.default, _ops.expect.default, check_inputs):
    torch.fx.node.has_side_effect(_op)
    _register_effectful_op(_op, _EffectType.ORDERED)
    _inductor.mend_before_lowering(_op)
    _regions.guard(_op)
torch.library.register_fake(_ops.expect.default, lambda *_arguments: None)

_ONE_WAY = ("send", "recv", "broadcast", "scatter")

Sizes = Sequence[int] | None
Function = TypeVar("Function", bound=Callable[..., Any])


def run_while_tracing(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without importing Dynamo, which takes seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def expect(group: Expected, group_rank: int | None = None, global_rank: int | None = None) -> None:
    _ops.expect(group.name, group.rank, group.size, group_rank, global_rank)


def functional(
    group: Expected,
    name: str,
    x: Tensor,
    op: str = "sum",
    src: int | None = None,
    group_src: int | None = None,
    dst: int | None = None,
    group_dst: int | None = None,
    split_dim: int = 0,
    split_sizes: Sizes = None,
    join_dim: int = 0,
    join_sizes: Sizes = None,
) -> Any:
    peers = (src, group_src, dst, group_dst)
    cuts = (split_dim, split_sizes or None, join_dim, join_sizes or None)
    handle = (group.name, group.rank, group.size)
    return _ops.functional(*handle, name, x, op, *peers, *cuts, 0, "", group.shard_set)


def new_values(
    group: Expected,
    name: str,
    outputs: list[Tensor],
    inputs: list[Tensor],
    given: Mapping[str, Any],
) -> list[Tensor]:
    """What the in-place call would leave in its outputs. `given` has its arguments, by name."""
    number = 0
    for key in ("tag", "src_tensor", "dst_tensor", "rows"):
        number = given.get(key, number)
    return _ops.in_place(
        *(group.name, group.rank, group.size, name),
        *([*outputs, *inputs] or [torch.empty(0)], len(outputs), given.get("op", "sum")),
        *[given.get(peer) for peer in ("src", "group_src", "dst", "group_dst")],
        number,
        *[given.get(sizes) or None for sizes in ("output_split_sizes", "input_split_sizes")],
        given.get("timeout_ms", 0),
        group.shard_set,
    )


def in_place(
    group: Expected,
    name: str,
    outputs: list[Tensor],
    inputs: list[Tensor],
    given: Mapping[str, Any],
) -> Any:
    """Returns what the eager call would, or NotImplemented for a break in the graph."""
    is_compiled = torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting()
    if is_compiled and torch.is_grad_enabled() and name in _ONE_WAY:
        # A compiled graph runs without grad mode, so neither end could tell of a cut gradient.
        if any(x.requires_grad and not x.is_leaf for x in inputs):
            return NotImplemented
        given = {**given, "op": "differentiated"}
    sender = given.get("src") if name == "recv" else None
    asks_sender = name == "recv" and sender is None
    extra = [outputs[0].new_empty((), dtype=torch.int64)] if asks_sender else []
    values = new_values(group, name, outputs + extra, inputs, given)
    # A value has a mark if it cuts a gradient, which only a parameter does not take on.
    takes_marks = [bool(inputs or name == "recv") and not x.requires_grad for x in outputs]
    for position, output in enumerate(outputs):
        # A new view knows of the marks that its base has just taken.
        (output.view_as(output) if takes_marks[position] else output.detach()).copy_(
            values[position]
        )
    return values[-1].item() if asks_sender else sender


@contextlib.contextmanager
def beginning_with(
    program: torch.export.ExportedProgram, op: Any, *arguments: Any
) -> Iterator[None]:
    """Meanwhile the program calls the op first."""
    graph = program.graph
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1]):
        call = graph.call_function(op, arguments)
    call.meta["val"] = None
    program.graph_module.recompile()
    try:
        yield
    finally:
        graph.erase_node(call)
        program.graph_module.recompile()
