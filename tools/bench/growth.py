"""One of two ranks that time many pending calls, and ten times as many. Rank 0 prints JSON."""

import gc
import json
import time
from collections.abc import Callable
from typing import Any

import torch

import dist_c10d as dist

COUNTS = (10_000, 100_000)
TURNS = 3

Case = Callable[[Any, list[torch.Tensor]], list[Any]]


def collectives(calls: Any, tensors: list[torch.Tensor]) -> list[Any]:
    """Rank 1 starts only once all of rank 0's are pending."""
    token = torch.zeros(1)
    if calls.get_rank() == 1:
        calls.recv(token, 0)
    works = [calls.all_reduce(x, async_op=True) for x in tensors]
    if calls.get_rank() == 0:
        calls.send(token, 1)
    return works


def receives(calls: Any, tensors: list[torch.Tensor]) -> list[Any]:
    """They are sent in the reverse order of their tags."""
    if calls.get_rank() == 0:
        works = [calls.irecv(x, 1, tag=tag) for tag, x in enumerate(tensors)]
        calls.barrier()
        return works
    calls.barrier()
    return [calls.isend(tensors[tag].fill_(2), 0, tag=tag) for tag in reversed(range(len(tensors)))]


def batch(calls: Any, tensors: list[torch.Tensor]) -> list[Any]:
    peer, outgoing = 1 - calls.get_rank(), torch.full((1,), 2.0)
    ops = [calls.P2POp(calls.irecv, x, peer) for x in tensors]
    return calls.batch_isend_irecv(ops + [calls.P2POp(calls.isend, outgoing, peer)] * len(ops))


def seconds(case: Case, calls: Any, count: int) -> float:
    values = torch.ones(count)
    tensors = list(values.split(1))
    gc.collect()
    calls.barrier()
    start = time.perf_counter()
    for work in case(calls, tensors):
        work.wait()
    calls.barrier()
    elapsed = time.perf_counter() - start
    assert values.eq(2).all(), "a result was wrong"
    return elapsed


def main() -> None:
    torch.distributed.init_process_group("dist_c10d")  # It serves our own calls too.
    gc.disable()  # Python's collector takes longer the more objects there are.
    figures = {}
    for door, calls in [("ours", dist), ("torch.distributed", torch.distributed)]:
        for case in (collectives, receives, batch):
            turns = [[seconds(case, calls, count) for count in COUNTS] for _ in range(TURNS)]
            for count, times in zip(COUNTS, zip(*turns, strict=True), strict=True):
                figures[f"{case.__name__} {count} {door}"] = sorted(times)[TURNS // 2]
    if dist.get_rank() == 0:
        print(json.dumps(figures))
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main()
