"""`Work.wait_for` gives up without failing anything."""

import os
import signal
import threading
import time

import pytest
import torch

import dist_c10d as dist
from support import gpus, processes
from support.errors import raises


def wait_for(work: dist.Work, timeout_ms: int) -> bool:
    return work.wait_for(timeout_ms)


def give_up_then_succeed(rank, scripted):
    wait = dist.jit.script(wait_for) if scripted else wait_for
    x, inbox = torch.tensor(10**rank), torch.tensor(0)
    if rank == 1:
        processes.board().read("expired")
        dist.all_reduce(x)
        return dist.send(x + 1, 0)

    works = dist.all_reduce(x, async_op=True), dist.irecv(inbox, 1)
    for work in works:
        assert not wait(work, 0)
        start = time.monotonic()
        assert not wait(work, 120)
        assert 0.12 <= time.monotonic() - start < 5
        with raises("InvalidArgument", "-2"):
            wait(work, -2)
    processes.board().post("expired")
    assert wait(works[0], -1) and wait(works[1], 60_000) and wait(works[1], 0)
    assert (x.item(), inbox.item(), dist.ProcessGroup("world").error()) == (11, 12, None)


@pytest.mark.parametrize("scripted", [False, True])
def test_a_wait_that_expires_leaves_the_call_running(backend, scripted):
    processes.run(give_up_then_succeed, 2, backend, scripted)


def interrupt_then_succeed(rank):
    x = torch.tensor(10**rank)
    if rank == 1:
        processes.board().read("interrupted")
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
            work.wait_for(-1)
        processes.board().post("interrupted")
    assert work.wait_for(-1)
    return x.item()


def test_an_interrupt_leaves_the_call_running():
    assert processes.run(interrupt_then_succeed, 2) == [11, 11]


def outlast_the_call(rank):
    if rank == 1:
        return processes.board().read("failed")
    with raises("Timeout", "rank 1"):
        dist.barrier(async_op=True, timeout_ms=100).wait_for(-1)
    processes.board().post("failed")


def test_the_deadline_of_the_call_still_holds():
    processes.run(outlast_the_call, 2)


def give_up_on_the_gpu(rank):
    x = torch.full((2,), 10.0**rank, device="cuda")
    dist.all_reduce(x.clone())  # The first call blocks until all have come.
    if rank == 1:
        processes.board().read("expired")
    work = dist.all_reduce(x, async_op=True)
    if rank == 0:
        assert not work.wait_for(0) and not work.wait_for(50)
        processes.board().post("expired")
    assert work.wait_for(-1)
    return x.tolist()


@pytest.mark.gpu
def test_on_a_gpu():
    assert gpus.run(give_up_on_the_gpu, 2, "nccl") == [[11, 11]] * 2
