"""Calls on CUDA tensors are ordered with the work on the caller's stream."""

import pytest
import torch

import dist_c10d as dist
from support import gpus

pytestmark = gpus.needs_gpu

BACKENDS = [pytest.param("nccl", marks=gpus.needs_nccl), "gloo", "shm"]


def produce_reduce_consume(rank):
    dist.all_reduce(torch.zeros(1, device="cuda"))  # Connecting may synchronise the device.
    totals = []
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        for asynchronous in (False, True):
            for step in (1, 2):
                with torch.cuda.stream(stream):
                    x = torch.zeros(step << 20, device="cuda")[::step]
                    if rank == 0:
                        gpus.occupy_the_stream()
                    x.fill_(rank + 1)
                    work = dist.all_reduce(x, async_op=asynchronous)
                    if asynchronous:
                        work.wait()
                    totals.append(x.min().item())
    return totals


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_call_follows_its_producer_and_precedes_its_consumer(backend):
    assert gpus.run(produce_reduce_consume, 2, backend) == [[3] * 8] * 2


def free_the_input_early(rank):
    gathered = torch.zeros(2, 1 << 20, device="cuda")
    dist.all_reduce(gathered)
    if rank == 1:
        gpus.occupy_the_stream()
    mine = torch.full((1 << 20,), rank + 1.0, device="cuda")
    work = dist.all_gather_into_tensor(gathered, mine, async_op=True)
    del mine
    torch.full((1 << 20,), -1.0, device="cuda")  # Takes the input's block, if that is free.
    work.wait()
    return [row.unique().tolist() for row in gathered]


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_allocator_does_not_reuse_the_input_of_a_pending_call(backend):
    assert gpus.run(free_the_input_early, 2, backend) == [[[1], [2]]] * 2


def wait_behind_a_busy_stream(_rank):
    group = dist.new_group(high_priority_stream=True)
    x = torch.ones(4, device="cuda")
    dist.all_reduce(x, group=group)
    torch.cuda.synchronize()
    for _ in range(10):
        gpus.occupy_the_stream()
    work = dist.all_reduce(x, group=group, async_op=True)
    work.wait()
    was_busy = not torch.cuda.current_stream().query()
    return was_busy, work.get_future().wait()[0].tolist()


@gpus.needs_nccl
def test_wait_orders_the_stream_without_blocking_the_host_on_a_high_priority_group():
    assert gpus.run(wait_behind_a_busy_stream, 2, "nccl") == [(True, [4] * 4)] * 2
