"""Every way of waiting for a call on a GPU ends with the error."""

import signal
import time

import pytest
import torch
from gpu_ranks import gpus_of, mine, on_nccl, total
from remote_ranks import hear_of_a_failure

import dist_c10d as dist

pytestmark = pytest.mark.gpu


def poll():
    work = dist.all_reduce(mine(), async_op=True)
    while not work.is_completed():
        time.sleep(0.001)


def after_the_stream(look):
    def wait():
        work = dist.all_reduce(mine(), async_op=True)
        torch.cuda.synchronize()
        look(work)

    return wait


def barrier_after_a_blocking_call():
    dist.all_reduce(mine())
    dist.barrier()


WAITS = {
    "barrier": dist.barrier,
    "barrier's work": lambda: dist.barrier(async_op=True).wait(),
    "barrier's future": lambda: dist.barrier(async_op=True).get_future().wait(),
    "barrier after a call": barrier_after_a_blocking_call,
    "polling": poll,
    "wait after the stream": after_the_stream(lambda work: work.wait()),
    "result after the stream": after_the_stream(lambda work: work.result()),
    "future after the stream": after_the_stream(lambda work: work.get_future().wait()),
    "receive": lambda: dist.irecv(mine(), 1).wait(-1),
    "send": lambda: dist.isend(mine(1 << 22), 1).wait(-1),
    "share": lambda: dist.share(None, 1),
    "split": lambda: dist.ProcessGroup("world").split(0),
    "sparse": lambda: dist.all_reduce(mine().float().to_sparse()),
}


@pytest.mark.parametrize("wait", WAITS)
@pytest.mark.parametrize("end", ["killed", "leaves"])
def test_every_wait_ends_with_the_error(wait, end):
    with gpus_of(2, "nccl") as ranks:
        calls = ranks[:1].start(WAITS[wait]).blocked()
        ranks[1].kill() if end == "killed" else ranks[1].run(dist.destroy_process_group)
        calls.fail_with("PeerLost", ranks[1].label)


FIRST_CALLS = {"collective": total, "message": lambda: dist.send(mine(), 1)}


@on_nccl
@pytest.mark.parametrize("call", FIRST_CALLS)
@pytest.mark.parametrize("end", ["death", "departure", "abort", "Ctrl-C"])
def test_the_wait_to_connect_ends(backend, call, end):
    with gpus_of(2, backend, is_connected=False) as ranks:
        (waiting,) = ranks[:1].start(FIRST_CALLS[call]).blocked(0.1)
        if end == "Ctrl-C":
            ranks[0].signal(signal.SIGINT)
            waiting.fail_with("KeyboardInterrupt")
        elif end == "abort":
            ranks[1].run(lambda: dist.ProcessGroup("world").abort())
            waiting.fail_with("Aborted", ranks[1].label)
        else:
            ranks[1].kill() if end == "death" else ranks[1].run(dist.destroy_process_group)
            waiting.fail_with("PeerLost", ranks[1].label)
            return
        ranks[1].run(hear_of_a_failure)
        ranks.run(lambda: dist.ProcessGroup("world").rebuild())
        assert ranks.run(total) == [11, 11]


@on_nccl
def test_a_rank_that_is_late_to_connect_is_named(backend):
    with gpus_of(3, backend, is_connected=False) as ranks:
        calls = ranks[:2].start(lambda: dist.all_reduce(mine(), timeout_ms=700))
        calls.fail_with("Timeout", ranks[2].label, "has not arrived")


@pytest.mark.parametrize("wait", ["barrier", "receive", "share", "split"])
def test_ctrl_c_ends_a_wait_for_the_gpu(wait):
    with gpus_of(2, "nccl") as ranks:
        calls = ranks[:1].start(WAITS[wait]).blocked()
        ranks[0].signal(signal.SIGINT)
        calls.fail_with("KeyboardInterrupt")
        ranks[0].run(torch.cuda.synchronize)
        ranks[1].run(hear_of_a_failure)
        ranks[1].start(total).fail_with("Aborted", ranks[0].label, "interrupted")
