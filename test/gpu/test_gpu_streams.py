"""Calls on CUDA tensors are ordered with the work on the caller's streams, and with each other."""

import pytest
import torch

import dist_c10d as dist
from support import gpus, processes
from support.models import recorded_calls

pytestmark = pytest.mark.gpu

on_every_backend = pytest.mark.parametrize("backend", ["nccl", "gloo", "shm"])


def full(value, count=1 << 16):
    return torch.full((count,), float(value), device="cuda")


def connect(rank, group=None):
    """The first call of each kind blocks the host, and a kernel's first launch may."""
    x = full(0)[::2]
    dist.all_reduce(x, group=group)
    dist.send_recv(x, 1 - rank, x, 1 - rank, group)
    gpus.occupy_the_stream(0)
    x.add_(1).min().item()
    dist.barrier(group)


def produce_call_consume(rank):
    connect(rank)

    def exchange(x):
        dist.send_recv(x.clone(), 1 - rank, x, 1 - rank)

    def gather(x):
        dist.gather(x.clone(), [x.clone(), x] if rank == 0 else None, 0)

    calls = [dist.all_reduce, lambda x: dist.all_reduce(x, async_op=True).wait(), exchange, gather]
    seen = []
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        for call in calls:
            for step, late in ((1, 1), (2, 0)):
                with torch.cuda.stream(stream):
                    x = full(0)[::step]
                    if rank == late:
                        gpus.occupy_the_stream(0.03)
                    call(x.fill_(rank + 1))
                    seen.append(x.min().item())
    return seen


@on_every_backend
def test_a_call_follows_its_producer_and_precedes_its_consumer(backend):
    assert gpus.run(produce_call_consume, 2, backend) == [
        [3, 3, 3, 3, 2, 2, 2, 2] * 2,
        [3, 3, 3, 3, 1, 1, 2, 2] * 2,
    ]


def finish_behind_a_busy_default_stream(rank):
    connect(rank)
    with torch.cuda.stream(torch.cuda.Stream()):
        x = full(rank + 1)[::2]
        work = dist.all_reduce(x, async_op=True)
        work.wait()
        return x.min().item()


@pytest.mark.parametrize("backend", ["gloo", "shm"])
def test_a_result_from_the_host_is_in_place_when_its_work_ends(backend):
    env = {"CUDA_DOUBLE_DELAY_US": 20_000}
    assert gpus.run(finish_behind_a_busy_default_stream, 2, backend, env=env) == [3, 3]


def read_through_a_future(rank):
    connect(rank)
    if rank == 1:
        gpus.occupy_the_stream()
    future = dist.all_reduce(full(rank + 1), async_op=True).get_future()
    return future.then(lambda done: done.value()[0] * 2).wait().min().item()


@on_every_backend
def test_a_future_orders_its_callbacks_and_its_waiter(backend):
    assert gpus.run(read_through_a_future, 2, backend) == [6, 6]


def follow_an_asynchronous_call(rank):
    connect(rank)
    x = full(1)[::2]  # Staged, so NCCL's own order does not cover it.
    if rank == 1:
        gpus.occupy_the_stream()
    work = dist.all_reduce(x, async_op=True)
    dist.all_reduce(x)
    work.wait()
    return x.unique().tolist()


def test_a_collective_follows_the_one_before_it_on_another_stream():
    assert gpus.run(follow_an_asynchronous_call, 2, "nccl") == [[4], [4]]


def free_the_input_early(rank, fate):
    connect(rank)
    gathered = full(0, 2 << 16)
    if rank == 1:
        gpus.occupy_the_stream()
    dist.all_reduce(full(0, 1), async_op=True)  # Holds rank 0's next call up.
    work = dist.all_gather_into_tensor(gathered, full(rank + 1), async_op=True)
    if fate == "waited for elsewhere":
        with torch.cuda.stream(torch.cuda.Stream()):
            work.wait()
    if fate != "kept":
        del work
    litter = [full(-1) for _ in range(4)]  # Takes the input's block, if that is free.
    dist.barrier()
    del litter
    return [row.unique().tolist() for row in gathered.chunk(2)]


@on_every_backend
@pytest.mark.parametrize("fate", ["kept", "dropped", "waited for elsewhere"])
def test_the_allocator_does_not_reuse_the_input_of_a_pending_call(backend, fate):
    assert gpus.run(free_the_input_early, 2, backend, fate) == [[[1], [2]]] * 2


def wait_behind_a_busy_stream(rank):
    group = dist.new_group(high_priority_stream=True)
    connect(rank, group)
    x = full(2, 4)
    gpus.occupy_the_stream(1)
    work = dist.all_reduce(x, group=group, async_op=True)
    work.wait()
    was_pending = not work.is_completed()
    work.wait(30_000)
    return was_pending, work.is_completed(), work.get_future().wait()[0].tolist()


def test_only_a_wait_with_a_timeout_blocks_the_host():
    assert gpus.run(wait_behind_a_busy_stream, 2, "nccl") == [(True, True, [4] * 4)] * 2


def meet_after_gpu_work(rank, how):
    connect(rank)
    gpus.occupy_the_stream(0.3)
    with recorded_calls() as calls:
        dist.all_reduce(full(1), async_op=True)
        if how == "blocking":
            dist.barrier()
        else:
            work = dist.barrier(async_op=True)
            work.wait() if how == "work" else work.get_future().wait()
        return [name for name, _ in calls][-2:], torch.cuda.current_stream().query()


@pytest.mark.parametrize("backend", ["nccl", "auto"])
@pytest.mark.parametrize("how", ["blocking", "work", "future"])
def test_a_barrier_waits_for_the_groups_gpu_work(backend, how):
    assert gpus.run(meet_after_gpu_work, 2, backend, how) == [(["all_reduce", "barrier"], True)] * 2


def work_past_a_pending_receive(rank):
    connect(rank)
    flag, x, total = full(0, 1), full(1, 8), 0
    receive = dist.irecv(flag, 1) if rank == 0 else None
    for _ in range(100):
        dist.all_reduce(x.fill_(1), async_op=True).wait()
        total += x[0].item()
    if rank == 1:
        dist.send(flag.fill_(7), 0)
    else:
        receive.wait()
    return total, flag.item()


def test_a_pending_receive_holds_up_none_of_many_calls():
    assert gpus.run(work_past_a_pending_receive, 2, "nccl") == [(200, 7)] * 2


def wait_for_the_first_of_two_receives(rank):
    connect(rank)
    first, second = full(rank), full(2 * rank)
    if rank == 1:
        dist.send(first, 0)
        processes.board().read("first is in")
        dist.send(second, 0)
    else:
        works = [dist.irecv(first, 1), dist.irecv(second, 1)]
        assert works[0].get_future().wait()[0][0].item() == 1
        processes.board().post("first is in")
        works[1].wait()
    return second[0].item()


def test_a_future_does_not_wait_for_later_calls():
    assert gpus.run(wait_for_the_first_of_two_receives, 2, "nccl") == [2, 2]


def gather_many_times(rank):
    connect(rank)
    before = torch.cuda.memory_reserved()
    gpus.occupy_the_stream(0.5)  # The host runs ahead of all forty.
    for _ in range(40):
        mine, gathered = full(rank, 1 << 20), full(0, 4 << 20).view(2, -1)[:, ::2]
        dist.all_gather_into_tensor(gathered, mine, async_op=True).wait()
    assert gathered[:, -1].tolist() == [0, 1]
    return (torch.cuda.memory_reserved() - before) >> 20


def test_asynchronous_calls_reuse_their_memory():
    # Two inputs and two outputs, and one 8 MiB copy to stage the output, in segments of 20 MiB.
    assert max(gpus.run(gather_many_times, 2, "nccl")) <= 80


def make_and_destroy_groups(rank):
    streams = []
    for _ in range(5):
        group = dist.new_group()
        connect(rank, group)
        group.shutdown()
        streams.append(gpus.counts().streams)
    return streams[-1] - streams[0], gpus.counts().live_communicators


@pytest.mark.double
def test_groups_leave_no_stream_or_communicator_behind():
    assert gpus.run(make_and_destroy_groups, 2, "nccl") == [(0, 0)] * 2
