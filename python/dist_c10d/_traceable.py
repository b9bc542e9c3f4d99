"""The forms of functional.py that go into torch.compile and torch.export graphs.

Each only converts its arguments for one op, which the core decomposes into torch's own. The
schemas here are saved format: exported programs name them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import _baked

_library = torch.library.Library("dist_c10d_traced", "FRAGMENT")
_ops = torch.ops.dist_c10d_traced


def _define(signature: str, decomposition: Callable[..., Tensor] | None = None) -> None:
    name = _library.define(f"{signature} -> Tensor")
    if decomposition is not None:
        _library.impl(name, decomposition, "CompositeImplicitAutograd")
    # The other members wait for the call, even if this one ignores the result.
    torch.fx.node.has_side_effect(getattr(_ops, name).default)


_define(
    "call(Tensor x, str name, str group, int rank, int size, str op='sum', int root=0, "
    "int split_dim=0, SymInt[] split_sizes=[], int join_dim=0, SymInt[] join_sizes=[])"
)

# The ops of the programs that 0.1.0 exported. A rank or a size of -1 is one that they do not give.
_define(
    "all_reduce(Tensor x, str op, str group)",
    lambda x, op, group: _ops.call(x, "all_reduce", group, -1, -1, op),
)
_define(
    "all_gather(Tensor x, int size, str group)",
    lambda x, size, group: _ops.call(x, "all_gather", group, -1, size),
)
_define(
    "reduce_scatter(Tensor x, str op, int size, str group)",
    lambda x, op, size, group: _ops.call(x, "reduce_scatter", group, -1, size, op),
)
_define(
    "broadcast(Tensor x, int root, int rank, str group)",
    lambda x, root, rank, group: _ops.call(x, "broadcast", group, rank, -1, root=root),
)
_define(
    "all_to_all(Tensor x, SymInt[] received, SymInt[] sent, str group)",
    lambda x, received, sent, group: _ops.call(
        x, "all_to_all_single", group, -1, len(sent), split_sizes=sent, join_sizes=received
    ),
)
_define(
    "copy_to_group(Tensor x, str group)",
    lambda x, group: _ops.call(x, "copy_to_group", group, -1, -1),
)
_define(
    "reduce_from_group(Tensor x, str group)",
    lambda x, group: _ops.call(x, "reduce_from_group", group, -1, -1),
)
_define(
    "gather_from_group(Tensor x, int rank, int size, str group)",
    lambda x, rank, size, group: _ops.call(x, "gather_from_group", group, rank, size),
)

Sizes = Sequence[int] | None


def _call(x: Tensor, name: str, group: str | None, **arguments: object) -> Any:
    group = "world" if group is None else group
    return _ops.call(x, name, group, *_baked.place_in(group), **arguments)


def all_reduce(x: Tensor, op: str = "sum", group: str | None = None) -> Any:
    return _call(x, "all_reduce", group, op=op)


def all_gather(x: Tensor, dim: int = 0, group: str | None = None, sizes: Sizes = None) -> Any:
    return _call(x, "all_gather", group, join_dim=dim, join_sizes=sizes or [])


def reduce_scatter(
    x: Tensor, op: str = "sum", dim: int = 0, group: str | None = None, sizes: Sizes = None
) -> Any:
    return _call(x, "reduce_scatter", group, op=op, split_dim=dim, split_sizes=sizes or [])


def broadcast(
    x: Tensor, src: int | None = None, group: str | None = None, group_src: int | None = None
) -> Any:
    return _call(x, "broadcast", group, root=_baked.root_in(group, src, group_src))


def all_to_all_single(
    x: Tensor,
    output_split_sizes: Sizes = None,
    input_split_sizes: Sizes = None,
    group: str | None = None,
) -> Any:
    sent, received = input_split_sizes or [], output_split_sizes or []
    return _call(x, "all_to_all_single", group, split_sizes=sent, join_sizes=received)


def shard_dim_all_to_all(
    x: Tensor, gather_dim: int, shard_dim: int, group: str | None = None
) -> Any:
    return _call(x, "shard_dim_all_to_all", group, split_dim=shard_dim, join_dim=gather_dim)


def copy_to_group(x: Tensor, group: str | None = None) -> Any:
    return _call(x, "copy_to_group", group)


def reduce_from_group(x: Tensor, group: str | None = None) -> Any:
    return _call(x, "reduce_from_group", group)


def gather_from_group(
    x: Tensor, dim: int = -1, group: str | None = None, sizes: Sizes = None
) -> Any:
    return _call(x, "gather_from_group", group, join_dim=dim, join_sizes=sizes or [])
