"""What only serves to open released files. No new graph has these ops.

0.1.0 and 0.2.0 exported them for a functional call on a bare name. Each decomposes into
`dist_c10d_graph::functional`. Their schemas are saved format.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ... import _eager

NAMESPACE = "dist_c10d_traced"

_library = torch.library.Library(NAMESPACE, "FRAGMENT")


def _define(signature: str, decomposition: Callable[..., Tensor]) -> None:
    name = _library.define(f"{signature} -> Tensor")
    _library.impl(name, decomposition, "CompositeImplicitAutograd")
    # The other members wait for the call, even if this one ignores the result.
    torch.fx.node.has_side_effect(getattr(torch.ops.dist_c10d_traced, name).default)


def _call(
    x: Tensor,
    name: str,
    group: str,
    rank: int,
    size: int,
    op: str = "sum",
    root: int = 0,
    split_dim: int = 0,
    split_sizes: Sequence[int] = (),
    join_dim: int = 0,
    join_sizes: Sequence[int] = (),
    global_root: int = -1,
) -> Tensor:
    """`rank` and `size` were the group's at export, whether or not the call depends on them."""
    is_cut = _eager.definitions["", f"functional_{name}"].is_cut
    handle = group, rank if split_sizes or join_sizes else -1, size if is_cut else -1
    peers = (global_root, None, None, None) if global_root >= 0 else (None, root, None, None)
    cuts = split_dim, split_sizes or None, join_dim, join_sizes or None
    return torch.ops.dist_c10d_graph.functional(*handle, name, x, op, *peers, *cuts, 0, "")


_define(
    "call(Tensor x, str name, str group, int rank, int size, str op='sum', int root=0, "
    "int split_dim=0, SymInt[] split_sizes=[], int join_dim=0, SymInt[] join_sizes=[], "
    "int global_root=-1)",
    _call,
)

# The ops of the programs that 0.1.0 exported. A rank or a size of -1 is one that they do not give.
_define(
    "all_reduce(Tensor x, str op, str group)",
    lambda x, op, group: _call(x, "all_reduce", group, -1, -1, op),
)
_define(
    "all_gather(Tensor x, int size, str group)",
    lambda x, size, group: _call(x, "all_gather", group, -1, size),
)
_define(
    "reduce_scatter(Tensor x, str op, int size, str group)",
    lambda x, op, size, group: _call(x, "reduce_scatter", group, -1, size, op),
)
_define(
    "broadcast(Tensor x, int root, int rank, str group)",
    lambda x, root, rank, group: _call(x, "broadcast", group, rank, -1, root=root),
)
_define(
    "all_to_all(Tensor x, SymInt[] received, SymInt[] sent, str group)",
    lambda x, received, sent, group: _call(
        x, "all_to_all_single", group, -1, len(sent), split_sizes=sent, join_sizes=received
    ),
)
_define(
    "copy_to_group(Tensor x, str group)",
    lambda x, group: _call(x, "copy_to_group", group, -1, -1),
)
_define(
    "reduce_from_group(Tensor x, str group)",
    lambda x, group: _call(x, "reduce_from_group", group, -1, -1),
)
_define(
    "gather_from_group(Tensor x, int rank, int size, str group)",
    lambda x, rank, size, group: _call(x, "gather_from_group", group, rank, size),
)
