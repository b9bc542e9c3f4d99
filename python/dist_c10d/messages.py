"""Point-to-point messages. All are scriptable; arguments are as in collectives.py.

Messages between two ranks with one tag keep their order. A message must fit its buffer exactly.
"""

from typing import NamedTuple, Optional

import torch
from torch import Tensor

from ._calls import core_call
from ._classes import Group, Work


@core_call
def send(
    tensor: Tensor,
    dst: Optional[int] = None,
    group: Group = None,
    tag: int = 0,
    group_dst: Optional[int] = None,
    timeout_ms: int = 0,
) -> None:
    """Sends a tensor. It may block until the tensor is received."""
    torch.ops.dist_c10d.send(tensor, dst, group, tag, group_dst, timeout_ms)


@core_call
def recv(
    tensor: Tensor,
    src: Optional[int] = None,
    group: Group = None,
    tag: int = 0,
    group_src: Optional[int] = None,
    timeout_ms: int = 0,
) -> int:
    """Receives, from anyone if no source is given. Returns the sender's global rank."""
    return torch.ops.dist_c10d.recv(tensor, src, group, tag, group_src, timeout_ms)


@core_call
def isend(
    tensor: Tensor,
    dst: Optional[int] = None,
    group: Group = None,
    tag: int = 0,
    group_dst: Optional[int] = None,
    timeout_ms: int = 0,
) -> Work:
    """Starts a send, which completes whether or not the Work is kept."""
    return torch.ops.dist_c10d.isend(tensor, dst, group, tag, group_dst, timeout_ms)


@core_call
def irecv(
    tensor: Tensor,
    src: Optional[int] = None,
    group: Group = None,
    tag: int = 0,
    group_src: Optional[int] = None,
    timeout_ms: int = 0,
) -> Work:
    """Starts a receive. The Work's `source_rank()` is the sender's global rank."""
    return torch.ops.dist_c10d.irecv(tensor, src, group, tag, group_src, timeout_ms)


@core_call
def send_recv(
    send_tensor: Tensor,
    dst: Optional[int],
    recv_tensor: Tensor,
    src: Optional[int] = None,
    group: Group = None,
    tag: int = 0,
    group_dst: Optional[int] = None,
    group_src: Optional[int] = None,
    timeout_ms: int = 0,
) -> None:
    """Sends and receives at once, so that a ring of members cannot deadlock."""
    torch.ops.dist_c10d.send_recv(
        send_tensor, dst, recv_tensor, src, group, tag, group_dst, group_src, timeout_ms
    )


@core_call
def send_recv_batch(
    send_tensors: list[Tensor],
    dsts: Optional[list[int]],
    recv_tensors: list[Tensor],
    srcs: Optional[list[int]],
    group: Group = None,
    tag: int = 0,
    timeout_ms: int = 0,
) -> None:
    """`send_recv` for any number of messages, with a global rank for each."""
    torch.ops.dist_c10d.send_recv_batch(
        send_tensors, dsts, recv_tensors, srcs, group, tag, timeout_ms
    )


class P2POp(NamedTuple):
    """One message of a batch. `op` is "isend" or "irecv" or, outside script, that function."""

    op: str
    tensor: Tensor
    peer: Optional[int] = None
    group: Group = None
    tag: int = 0
    group_peer: Optional[int] = None


@core_call
def batch_isend_irecv(p2p_op_list: list[P2POp], timeout_ms: int = 0) -> list[Work]:
    """Starts messages on one group that progress together, and returns a Work for each."""
    rows: list[tuple[str, Tensor, Optional[int], Group, int, Optional[int]]] = []
    for op, tensor, peer, group, tag, group_peer in p2p_op_list:
        if not torch.jit.is_scripting():
            op = getattr(op, "__name__", op)
        rows.append((op, tensor, peer, group, tag, group_peer))
    return torch.ops.dist_c10d.batch_isend_irecv(rows, timeout_ms)


@core_call
def wait_all(works: list[Work], timeout_ms: int = 0) -> None:
    """Waits for all the works, then raises the first error among them."""
    torch.ops.dist_c10d.wait_all(works, timeout_ms)
