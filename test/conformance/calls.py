"""What each call means: given a trial `t`, build the arguments and say what they must become."""

import torch

import dist_c10d as dist
from dist_c10d import functional

from . import oracle

CALLS = []
REDUCTIONS = []
TENSORS_PER_MEMBER = 2


def moves(call):
    CALLS.append(call)
    return call


def reduces(call):
    REDUCTIONS.append(call)
    return moves(call)


@moves
def broadcast(t):
    tensor = t.changing(t.value(t.rank), t.value(t.root))
    t.issue(dist.broadcast, tensor, **t.peer("src", t.root))


@moves
def share(t):
    tensor = t.input(t.value(t.root)) if t.rank == t.root else None
    t.returned(t.invoke(dist.share, tensor, **t.peer("src", t.root)), t.value(t.root))


@reduces
def all_reduce(t):
    t.issue(dist.all_reduce, t.changing(t.value(t.rank), t.reduced()))


@reduces
def reduce(t):
    mine = t.value(t.rank)
    tensor = t.changing(mine, t.reduced() if t.rank == t.root else mine)
    t.issue(dist.reduce, tensor, **t.peer("dst", t.root))


@moves
def all_gather(t):
    parts = [t.value(r, shape=t.shape(r)) for r in t.everyone]
    t.issue(dist.all_gather, [t.output(part) for part in parts], t.input(parts[t.rank]))


@moves
def all_gather_into_tensor(t):
    parts = [t.value(r) for r in t.everyone]
    t.issue(dist.all_gather_into_tensor, t.output(t.joined(parts)), t.input(parts[t.rank]))


@moves
def gather(t):
    parts = [t.value(r, shape=t.shape(r)) for r in t.everyone]
    outputs = [t.output(part) for part in parts] if t.rank == t.root else None
    t.issue(dist.gather, t.input(parts[t.rank]), outputs, **t.peer("dst", t.root))


@moves
def scatter(t):
    parts = [t.value(r, shape=t.shape(r)) for r in t.everyone]
    inputs = [t.input(part) for part in parts] if t.rank == t.root else None
    t.issue(dist.scatter, t.output(parts[t.rank]), inputs, **t.peer("src", t.root))


@reduces
def reduce_scatter(t):
    inputs = [t.input(t.value(t.rank, r, shape=t.shape(r))) for r in t.everyone]
    t.issue(dist.reduce_scatter, t.output(t.reduced(t.rank, shape=t.shape(t.rank))), inputs)


@reduces
def reduce_scatter_tensor(t):
    whole = t.joined([t.value(t.rank, r) for r in t.everyone])
    t.issue(dist.reduce_scatter_tensor, t.output(t.reduced(t.rank)), t.input(whole))


def _exchanged(t):
    """What this member receives from each member, and what it sends to each."""
    received = [t.value(r, t.rank, shape=t.shape(r, t.rank)) for r in t.everyone]
    sent = [t.value(t.rank, r, shape=t.shape(t.rank, r)) for r in t.everyone]
    return received, sent


def _as_rows(t, parts):
    """The parts as one tensor, and its split sizes if those must be given."""
    rows = [part if part.dim() else part[None] for part in parts]
    return oracle.join(torch.cat, rows), [len(part) for part in rows] if t.case.uneven else None


@moves
def all_to_all(t):
    received, sent = _exchanged(t)
    t.issue(dist.all_to_all, [t.output(x) for x in received], [t.input(x) for x in sent])


@moves
def all_to_all_single(t):
    (received, output_splits), (sent, input_splits) = (_as_rows(t, x) for x in _exchanged(t))
    t.issue(dist.all_to_all_single, t.output(received), t.input(sent), output_splits, input_splits)


def _items(t):
    """The index and shape of each tensor of a coalesced call."""
    return list(enumerate([t.shape(0), (), t.shape(1)]))


@reduces
def all_reduce_coalesced(t):
    tensors = [t.changing(t.value(t.rank, i, shape=s), t.reduced(i, shape=s)) for i, s in _items(t)]
    t.issue(dist.all_reduce_coalesced, tensors)


@moves
def all_gather_coalesced(t):
    outputs = [[t.output(t.value(r, i, shape=s)) for i, s in _items(t)] for r in t.everyone]
    inputs = [t.input(t.value(t.rank, i, shape=s)) for i, s in _items(t)]
    t.issue(dist.all_gather_coalesced, outputs, inputs)


@moves
def all_gather_into_tensor_coalesced(t):
    wholes = [t.joined([t.value(r, i, shape=s) for r in t.everyone]) for i, s in _items(t)]
    inputs = [t.input(t.value(t.rank, i, shape=s)) for i, s in _items(t)]
    t.issue(dist.all_gather_into_tensor_coalesced, [t.output(x) for x in wholes], inputs)


@reduces
def reduce_scatter_tensor_coalesced(t):
    wholes = [t.joined([t.value(t.rank, i, r, shape=s) for r in t.everyone]) for i, s in _items(t)]
    outputs = [t.output(t.reduced(i, t.rank, shape=s)) for i, s in _items(t)]
    t.issue(dist.reduce_scatter_tensor_coalesced, outputs, [t.input(x) for x in wholes])


def _participants(t):
    """In a multi-tensor call, this member's participants, and all of them."""
    first = t.rank * TENSORS_PER_MEMBER
    return range(first, first + TENSORS_PER_MEMBER), range(t.size * TENSORS_PER_MEMBER)


def _root_participant(t):
    """The root's chosen tensor, and the participant that it is."""
    index = t.case.seed % TENSORS_PER_MEMBER
    return index, t.root * TENSORS_PER_MEMBER + index


def _reduced_over(t, participants, *key):
    return oracle.reduce(t.case.op, [t.value(p, *key) for p in participants], TENSORS_PER_MEMBER)


@moves
def broadcast_multigpu(t):
    (mine, _), (index, source) = _participants(t), _root_participant(t)
    tensors = [t.changing(t.value(p), t.value(source)) for p in mine]
    t.issue(dist.broadcast_multigpu, tensors, src_tensor=index, **t.peer("src", t.root))


@reduces
def all_reduce_multigpu(t):
    mine, everyone = _participants(t)
    total = _reduced_over(t, everyone)
    t.issue(dist.all_reduce_multigpu, [t.changing(t.value(p), total) for p in mine])


@reduces
def reduce_multigpu(t):
    (mine, everyone), (index, destination) = _participants(t), _root_participant(t)
    total = _reduced_over(t, everyone)
    tensors = [t.changing(t.value(p), total if p == destination else t.value(p)) for p in mine]
    t.issue(dist.reduce_multigpu, tensors, dst_tensor=index, **t.peer("dst", t.root))


@moves
def all_gather_multigpu(t):
    mine, everyone = _participants(t)
    outputs = [[t.output(t.value(p)) for p in everyone] for _ in mine]
    t.issue(dist.all_gather_multigpu, outputs, [t.input(t.value(p)) for p in mine])


@reduces
def reduce_scatter_multigpu(t):
    mine, everyone = _participants(t)
    outputs = [t.output(_reduced_over(t, everyone, p)) for p in mine]
    inputs = [[t.input(t.value(p, q)) for q in everyone] for p in mine]
    t.issue(dist.reduce_scatter_multigpu, outputs, inputs)


@moves
def pass_round_the_ring(t):
    if t.size == 1:
        return
    after, before = t.member.next, t.member.previous
    sent = t.input(t.value(t.rank, shape=t.shape(t.rank)))
    received = t.output(t.value(before, shape=t.shape(before)))
    peers = {"dst": None, **t.peer("dst", after), **t.peer("src", before)}
    t.invoke(dist.send_recv, sent, recv_tensor=received, **peers)


@reduces
def functional_all_reduce(t):
    t.returned(t.invoke(functional.all_reduce, t.input(t.value(t.rank))), t.reduced())


@moves
def functional_broadcast(t):
    result = t.invoke(functional.broadcast, t.input(t.value(t.rank)), **t.peer("src", t.root))
    t.returned(result, t.value(t.root))


def _shards(t):
    """A dimension, each member's shape, and their extents if those must be given."""
    shapes = [
        (t.shape(r) or (1,))[::-1] if t.case.stacked else t.shape(r) or (1,) for r in t.everyone
    ]
    dim = -1 if t.case.stacked else 0
    return dim, shapes, [shape[dim] for shape in shapes] if t.case.uneven else None


@moves
def functional_all_gather(t):
    dim, shapes, sizes = _shards(t)
    parts = [t.value(r, shape=shapes[r]) for r in t.everyone]
    result = t.invoke(functional.all_gather, t.input(parts[t.rank]), dim=dim, sizes=sizes)
    t.returned(result, oracle.join(torch.cat, parts, dim))


@reduces
def functional_reduce_scatter(t):
    dim, shapes, sizes = _shards(t)
    whole = oracle.join(torch.cat, [t.value(t.rank, r, shape=shapes[r]) for r in t.everyone], dim)
    result = t.invoke(functional.reduce_scatter, t.input(whole), dim=dim, sizes=sizes)
    t.returned(result, t.reduced(t.rank, shape=shapes[t.rank]))


@moves
def functional_all_to_all_single(t):
    (received, output_splits), (sent, input_splits) = (_as_rows(t, x) for x in _exchanged(t))
    result = t.invoke(functional.all_to_all_single, t.input(sent), output_splits, input_splits)
    t.returned(result, received)


@moves
def functional_shard_dim_all_to_all(t):
    shape = (2, 3, *t.case.shape)
    whole = oracle.join(torch.cat, [t.value(t.rank, r, shape=shape) for r in t.everyone], 1)
    result = t.invoke(functional.shard_dim_all_to_all, t.input(whole), 0, 1)
    expected = oracle.join(torch.cat, [t.value(r, t.rank, shape=shape) for r in t.everyone])
    t.returned(result, expected)
