"""Ranks of remote_ranks that have a GPU each."""

import contextlib

import pytest
import torch
from remote_ranks import join, me, processes_of

import dist_c10d as dist
from support import gpus

on_nccl = pytest.mark.parametrize("backend", ["nccl", "auto"])
# Above 16 members, some have no link and depend on a relay.
TWENTY = pytest.param(20, marks=[pytest.mark.on_request, pytest.mark.double])
on_every_size = pytest.mark.parametrize("size", [2, 4, TWENTY])


def mine(count=4):
    return torch.full((count,), 10 ** (me.rank % 10), device="cuda")


def total(timeout_ms=-1, **options):
    """As in remote_ranks, and the host waits for it."""
    x = mine()
    dist.all_reduce(x, async_op=True, **options).wait(timeout_ms)
    (value,) = x.unique().tolist()
    return value


def digits(ranks):
    return [sum(10 ** (member.rank % 10) for member in ranks)] * len(ranks)


def connect():
    total()
    others = [r for r in dist.get_process_group_ranks() if 0 < abs(r - me.rank) < 4]
    ops = [dist.P2POp(name, mine(), r) for r in others for name in ("isend", "irecv")]
    dist.wait_all(dist.batch_isend_irecv(ops), -1)


@contextlib.contextmanager
def gpus_of(size, backend, *, is_connected=True, apart=False, env=None):
    """More than 16 are on hosts of five, if the backend reaches other hosts."""
    placement = [rank // 5 for rank in range(size)] if size > 16 and backend != "shm" else None
    with processes_of(size, env, placement) as ranks:
        ranks.run(lambda: gpus.claim(me.rank, apart=apart))
        ranks.run(join, backend)
        ranks.run(connect if is_connected else lambda: mine().sum().item())
        yield ranks
