"""The ops of csrc/ops, which carry a handle's name, rank and size through compiled graphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from . import _inductor
from ._handles import Expected

NAMESPACE = "dist_c10d_graph"

_ops = getattr(torch.ops, NAMESPACE)

# No pass of torch.compile or AOTInductor may drop, merge or reorder these.
for _op in (_ops.functional.default, _ops.in_place.default, _ops.expect.default):
    torch.fx.node.has_side_effect(_op)
    _register_effectful_op(_op, _EffectType.ORDERED)
    _inductor.mend_before_lowering(_op)
torch.library.register_fake(_ops.expect.default, lambda *_arguments: None)

Sizes = Sequence[int] | None
Function = TypeVar("Function", bound=Callable[..., Any])


def run_while_tracing(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without importing Dynamo, which takes seconds."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def would_be_recomputed() -> bool:
    """Whether torch.compile is in a checkpoint, where it fails on ops that are kept in order."""
    if torch.compiler.is_exporting() or torch._guards.CompileContext.try_get() is None:
        return False
    from torch._dynamo.symbolic_convert import InstructionTranslator

    regions = InstructionTranslator.current_tx().output.tracers
    return any("checkpoint" in str(region.source_target) for region in regions)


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
    if would_be_recomputed():
        return NotImplemented
    peers = (src, group_src, dst, group_dst)
    cuts = (split_dim, split_sizes or None, join_dim, join_sizes or None)
    return _ops.functional(group.name, group.rank, group.size, name, x, op, *peers, *cuts, 0, "")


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
    )


def in_place(
    group: Expected,
    name: str,
    outputs: list[Tensor],
    inputs: list[Tensor],
    given: Mapping[str, Any],
) -> Any:
    """Returns what the eager call would."""
    sender = given.get("src") if name == "recv" else None
    asks_sender = name == "recv" and sender is None
    extra = [outputs[0].new_empty((), dtype=torch.int64)] if asks_sender else []
    values = new_values(group, name, outputs + extra, inputs, given)
    for position, output in enumerate(outputs):
        output.detach().copy_(values[position])
    return values[-1].item() if asks_sender else sender
