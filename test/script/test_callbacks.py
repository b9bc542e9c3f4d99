"""The callbacks of a group's collectives make their calls in that order, on a few threads."""

import os
import random
import threading
import time

import pytest
import torch
import torch.distributed

import dist_c10d as dist
from support import processes
from support.errors import raises


def through(door, program, *args):
    """Runs `program(rank, calls, *args)`, where `calls` is dist_c10d or torch.distributed."""
    with processes.Job(2) as job:
        job.start_all(_initialised, door, program, args)
        return job.results()


def _initialised(rank, door, program, args):
    calls = dist if door == "ours" else torch.distributed
    calls.init_process_group(None if door == "ours" else "dist_c10d")
    result = program(rank, calls, *args)
    calls.destroy_process_group()
    return result


on_each_door = pytest.mark.parametrize("door", ["ours", "torch.distributed"])


def pending(rank, calls, count, callback):
    """The futures of `callback(i, futures)` for each of many calls, which rank 1 holds up."""
    board = processes.board()
    if rank == 1:
        board.read("attached")
    futures = [calls.all_reduce(torch.ones(1), async_op=True).get_future() for _ in range(count)]
    chained = [f.then(lambda _, i=i: callback(i, futures)) for i, f in enumerate(futures)]
    board.post("attached")
    return [future.wait() for future in chained]


def sums_from_callbacks(rank, calls, longest_nap):
    rng = random.Random(rank)

    def add(i, _futures):
        time.sleep(rng.random() * longest_nap)
        x = torch.tensor([100.0**rank * (i + 1)])
        calls.all_reduce(x)
        return x.item()

    return pending(rank, calls, 8, add)


@on_each_door
@pytest.mark.parametrize("longest_nap", [0, 0.06])
def test_their_calls_pair_up_in_order(door, longest_nap):
    assert through(door, sums_from_callbacks, longest_nap) == [[101 * i for i in range(1, 9)]] * 2


def waits_for_later_futures(rank, calls):
    def add(i, futures):
        x = torch.tensor([100.0**rank * (i + 1)])
        if i == 0:
            x *= futures[-1].wait()[0] / 2
        calls.all_reduce(x, async_op=True).get_future().wait()
        return x.item()

    # On rank 1 the first callback may run as it is added, and that is its turn too.
    return pending(rank, calls, 4, add)


@on_each_door
def test_one_may_wait_for_a_later_future(door):
    assert through(door, waits_for_later_futures) == [[101, 202, 303, 404]] * 2


def count_threads(rank, calls):
    before = len(os.listdir("/proc/self/task"))

    def count(_i, _futures):
        time.sleep(0.0002)
        return len(os.listdir("/proc/self/task"))

    return max(pending(rank, calls, 3000, count)) - before


@on_each_door
def test_thousands_need_only_a_few_threads(door):
    assert max(through(door, count_threads)) <= 12


def overtake_a_callback(rank):
    """A callback waits for a thread that makes a collective first."""
    started, may_go_on = threading.Event(), threading.Event()

    def late_call(_):
        started.set()
        may_go_on.wait(30)
        with raises("InvalidArgument", "callback of call #1"):
            dist.barrier()

    if rank == 1:
        processes.board().read("attached")
        return [dist.barrier() for _ in range(3)]
    done = dist.barrier(async_op=True).get_future().then(late_call)
    processes.board().post("attached")
    assert started.wait(30)
    dist.barrier(async_op=True).get_future().wait()
    dist.barrier()
    may_go_on.set()
    return done.wait()


def test_a_callback_that_has_lost_its_turn_is_refused():
    processes.run(overtake_a_callback, 2)
