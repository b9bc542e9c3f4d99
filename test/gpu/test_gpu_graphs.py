"""Calls inside the capture of a CUDA graph."""

import time

import pytest
import torch

import dist_c10d as dist
from dist_c10d import functional
from support import gpus
from support.errors import raises

pytestmark = pytest.mark.gpu


def layer(x, rank):
    total = functional.all_reduce(x)
    strided = torch.stack([x, x], 1)[:, 0]
    work = dist.all_reduce(strided, async_op=True)
    dist.all_reduce(strided)
    future = dist.all_reduce(x * 10, async_op=True).get_future()
    theirs = torch.empty_like(x)
    dist.send_recv(x, 1 - rank, theirs, 1 - rank)
    work.wait()
    return torch.cat([total, strided, future.wait()[0], theirs, functional.all_gather(x)])


def capture_and_replay(rank):
    x = torch.zeros(1, device="cuda")
    layer(x, rank)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = layer(x, rank)
    seen = []
    for step in (1, 2):
        x.fill_(step * (rank + 1))
        graph.replay()
        seen += [y.tolist(), layer(x, rank).tolist()]
    dist.destroy_process_group()  # NCCL cannot let go while the graph lives.
    return seen


@pytest.mark.parametrize("backend", ["nccl", "auto"])
def test_a_graph_is_replayed_between_eager_calls(backend):
    for rank, seen in enumerate(gpus.run(capture_and_replay, 2, backend)):
        once = [3, 6, 30, 2 - rank, 1, 2]
        assert seen == [once, once, [2 * v for v in once], [2 * v for v in once]]


def capture_while_a_call_is_pending(rank):
    x, early = torch.ones(1, device="cuda"), torch.ones(1, device="cuda")
    dist.all_reduce(x)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    if rank == 1:
        gpus.occupy_the_stream(0.3)
    work = dist.all_reduce(early, async_op=True)
    with torch.cuda.stream(stream):
        graph.capture_begin()
        dist.all_reduce(x)
        time.sleep(0.05)  # The library is polling the pending call all the while.
        work.wait()
        x += early
        graph.capture_end()
        graph.replay()
        return x.item()


def test_a_capture_survives_a_call_that_was_pending_when_it_began():
    assert gpus.run(capture_while_a_call_is_pending, 2, "nccl") == [6, 6]


def try_what_cannot_be_captured(rank):
    x = torch.ones(1, device="cuda")
    unconnected, compared = dist.new_group(), dist.new_group(check_calls=True)
    through_host = dist.new_group(backend="shm")
    for group in (None, compared, through_host):
        dist.all_reduce(x.clone(), group=group)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work = dist.all_reduce(x, async_op=True)
        for call in (
            lambda: dist.all_reduce(x, group=unconnected),
            lambda: dist.all_reduce(x, group=compared),
            lambda: dist.all_reduce(x, group=through_host),
            lambda: dist.send(x, 1 - rank),
            lambda: dist.share(x, 0),
            lambda: dist.all_reduce_multigpu([x, x + 1]),
            dist.barrier,
            work.is_completed,
            lambda: work.wait(1000),
        ):
            with raises("Unavailable", "CUDA graph"):
                call()
        work.wait()
    graph.replay()
    for group in (None, unconnected, compared, through_host):
        dist.all_reduce(x, group=group)
    return x.item()


def test_what_needs_the_host_is_refused_and_spoils_nothing():
    assert gpus.run(try_what_cannot_be_captured, 2, "nccl") == [32, 32]
