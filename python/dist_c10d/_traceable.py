"""The forms of functional.py that go into torch.compile and torch.export graphs.

They come down to torch's own `_c10d_functional` ops, which find a group in c10d's registry, so an
AOTInductor package needs no code of ours. The group's rank and size are constants of the graph.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._native import extension
from .ranks import get_process_group_ranks, get_rank

Step = Callable[..., Tensor]

_library = torch.library.Library("dist_c10d_traced", "DEF")
_ops = torch.ops.dist_c10d_traced


def _require(condition: bool, complaint: str) -> None:
    if not condition:
        raise torch.distributed.DistError(f"[dist_c10d:InvalidArgument] {complaint}")


def _stock(name: str, x: Tensor, *args: object) -> Any:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(getattr(ops, name)(x.contiguous(), *args))


def _define(signature: str, forward: Step, adjoint: Step) -> None:
    """Defines an op that decomposes into `forward`. Both steps take the op's arguments.

    A bare autograd.Function would do for compile, but export inlines one and drops its backward.
    """

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: Tensor, *args: object) -> Tensor:
            ctx.args = args
            return forward(x, *args)

        @staticmethod
        def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
            return adjoint(grad, *ctx.args), *(None for _ in ctx.args)

    name = _library.define(f"{signature} -> Tensor")
    _library.impl(name, Function.apply, "CompositeImplicitAutograd")
    # The other members wait for the call, even if this one ignores the result.
    torch.fx.node.has_side_effect(getattr(_ops, name).default)


def _linear(op: str) -> str:
    _require(op in ("sum", "avg"), f'"{op}" has no gradient; "sum" and "avg" do')
    return op


def _reduce_scatter_adjoint(grad: Tensor, op: str, size: int, group: str) -> Any:
    return _ops.all_gather(grad / size if _linear(op) == "avg" else grad, size, group)


def _broadcast_adjoint(grad: Tensor, root: int, rank: int, group: str) -> Tensor:
    return torch.where(grad.new_full((), rank) == root, _ops.all_reduce(grad, "sum", group), 0)


_define(
    "all_reduce(Tensor x, str op, str group)",
    lambda x, op, group: _stock("all_reduce", x, op, group),
    lambda grad, op, group: _ops.all_reduce(grad, _linear(op), group),
)
_define(
    "all_gather(Tensor x, int size, str group)",
    lambda x, size, group: _stock("all_gather_into_tensor", x, size, group),
    lambda grad, size, group: _ops.reduce_scatter(grad, "sum", size, group),
)
_define(
    "reduce_scatter(Tensor x, str op, int size, str group)",
    lambda x, op, size, group: _stock("reduce_scatter_tensor", x, op, size, group),
    _reduce_scatter_adjoint,
)
_define(
    "broadcast(Tensor x, int root, int rank, str group)",
    lambda x, root, rank, group: _stock("broadcast", x, root, group),
    _broadcast_adjoint,
)
_define(
    "all_to_all(Tensor x, SymInt[] received, SymInt[] sent, str group)",
    lambda x, received, sent, group: _stock("all_to_all_single", x, received, sent, group),
    lambda grad, received, sent, group: _ops.all_to_all(grad, sent, received, group),
)
_define(
    "copy_to_group(Tensor x, str group)",
    lambda x, group: x.clone(),
    lambda grad, group: _ops.reduce_from_group(grad, group),
)
# These two get their input under a leading dimension of 1. Otherwise the compiler would merge them
# with an all_reduce or all_gather of the same tensor, and give both results one adjoint.
_define(
    "reduce_from_group(Tensor x, str group)",
    lambda x, group: _stock("all_reduce", x, "sum", group),
    lambda grad, group: _ops.copy_to_group(grad, group),
)
_define(
    "gather_from_group(Tensor x, int rank, int size, str group)",
    lambda x, rank, size, group: _stock("all_gather_into_tensor", x, size, group),
    lambda grad, rank, size, group: grad.narrow(0, rank, 1),
)


def _find(group: str | None) -> tuple[str, int, tuple[int, ...]]:
    """The group's name, this member's group rank, and the members' global ranks."""
    import torch.distributed._functional_collectives  # noqa: F401 - the stock ops' shape rules

    name = "world" if group is None else group
    extension.to_torch(name)  # torch.distributed empties the registry when it shuts down
    return name, get_rank(name), tuple(get_process_group_ranks(name))


# What torch.compiler.assume_constant_result does, without importing Dynamo, which takes seconds.
_find._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _padded(rows: Tensor, count: int) -> Tensor:
    return torch.cat([rows, rows.new_zeros(count - rows.size(0), *rows.shape[1:])])


def _split(rows: Tensor, sizes: Sequence[int] | None, members: int) -> list[int]:
    """How many of the rows are each member's."""
    parts = list(sizes) if sizes else [rows.size(0) // members] * members
    _require(len(parts) == members, "the sizes must be one per member")
    _require(sum(parts) == rows.size(0), "the members' parts do not add up to the tensor")
    return parts


def _gather(
    equal: Step, x: Tensor, dim: int, sizes: Sequence[int] | None, rank: int, members: int
) -> Tensor:
    """Gathers along `dim` with `equal`, which takes the same number of rows from each member."""
    rows = x.movedim(dim, 0)
    if not sizes:
        return equal(rows).movedim(0, dim).contiguous()
    _require(len(sizes) == members, "the sizes must be one per member")
    _require(sizes[rank] == rows.size(0), "this member's size is not that of its tensor")
    most = max(sizes)
    whole = equal(_padded(rows, most))
    parts = [whole.narrow(0, member * most, size) for member, size in enumerate(sizes)]
    return torch.cat(parts).movedim(0, dim).contiguous()


def all_reduce(x: Tensor, op: str = "sum", group: str | None = None) -> Any:
    return _ops.all_reduce(x, op.lower(), _find(group)[0])


def all_gather(
    x: Tensor, dim: int = 0, group: str | None = None, sizes: list[int] | None = None
) -> Any:
    name, rank, ranks = _find(group)
    size = len(ranks)
    return _gather(lambda rows: _ops.all_gather(rows, size, name), x, dim, sizes, rank, size)


def reduce_scatter(
    x: Tensor,
    op: str = "sum",
    dim: int = 0,
    group: str | None = None,
    sizes: list[int] | None = None,
) -> Any:
    name, rank, ranks = _find(group)
    rows = x.movedim(dim, 0)
    parts = _split(rows, sizes, len(ranks))
    if sizes:
        rows = torch.cat([_padded(part, max(parts)) for part in rows.split(parts)])
    mine = _ops.reduce_scatter(rows, op.lower(), len(ranks), name).narrow(0, 0, parts[rank])
    return mine.movedim(0, dim).contiguous()


def broadcast(
    x: Tensor, src: int | None = None, group: str | None = None, group_src: int | None = None
) -> Any:
    name, rank, ranks = _find(group)
    _require((src is None) != (group_src is None), "give either src or group_src")
    root = ranks.index(src) if src in ranks else group_src
    _require(root is not None and 0 <= root < len(ranks), "the source is not a member")
    return _ops.broadcast(x, root, rank, name)


def all_to_all_single(
    x: Tensor,
    output_split_sizes: list[int] | None = None,
    input_split_sizes: list[int] | None = None,
    group: str | None = None,
) -> Any:
    name, rank, ranks = _find(group)
    sent = _split(x, input_split_sizes, len(ranks))
    return _ops.all_to_all(x, list(output_split_sizes or [sent[rank]] * len(ranks)), sent, name)


def shard_dim_all_to_all(
    x: Tensor, gather_dim: int, shard_dim: int, group: str | None = None
) -> Any:
    name, _, ranks = _find(group)
    shards = x.split(_split(x.movedim(shard_dim, 0), None, len(ranks)), shard_dim)
    ones = [1] * len(ranks)
    return torch.cat(_ops.all_to_all(torch.stack(shards), ones, ones, name).unbind(), gather_dim)


def copy_to_group(x: Tensor, group: str | None = None) -> Any:
    return _ops.copy_to_group(x, _find(group)[0])


def reduce_from_group(x: Tensor, group: str | None = None) -> Any:
    return _ops.reduce_from_group(x[None], _find(group)[0])[0]


def gather_from_group(
    x: Tensor, dim: int = -1, group: str | None = None, sizes: list[int] | None = None
) -> Any:
    name, rank, ranks = _find(group)
    size = len(ranks)

    def equal(rows: Tensor) -> Any:
        return _ops.gather_from_group(rows[None], rank, size, name).flatten(0, 1)

    return _gather(equal, x, dim, sizes, rank, size)
