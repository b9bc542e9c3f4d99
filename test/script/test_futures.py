"""A Work's future, in eager Python and under torch.jit.wait."""

import threading
import time

import pytest
import torch
from torch import Tensor

import dist_c10d as dist
from support import processes
from support.errors import raises

WORLD = dist.ProcessGroup("world")


def wait_in_script(work: dist.Work) -> list[Tensor]:
    return dist.jit.wait(work.get_future())


def chain_of_sums(x: Tensor, group: dist.ProcessGroup) -> Tensor:
    """The interpreter suspends at each wait, and makes the next call wherever it resumes."""
    for _ in range(3):
        x = dist.jit.wait(group.allreduce([x + 1]).get_future())[0]
        dist.all_reduce(x, group=group)
    return x


def run_chain(_rank):
    return dist.jit.script(chain_of_sums)(torch.tensor(0), WORLD).item()


def test_a_script_makes_calls_after_waiting_for_a_future(backend):
    assert processes.run(run_chain, 2, backend) == [84, 84]
    dist.jit.script(chain_of_sums)
    assert dist.run_local(run_chain, 2, backend) == [84, 84]


def test_a_future_outlives_its_work_and_runs_callbacks_on_the_result(backend):
    attached = threading.Event()

    def run(rank):
        if rank == 1:
            attached.wait()
        future = WORLD.allreduce([torch.tensor([1, rank, 3])[::2]]).get_future()
        doubled = future.then(lambda done: 2 * done.value()[0])
        if rank == 0:
            assert not future.done()
            attached.set()
        return doubled.wait().tolist()

    assert dist.run_local(run, 2, backend) == [[4, 12]] * 2


def test_finished_work_and_messages_have_futures_too(backend):
    scripted_wait = dist.jit.script(wait_in_script)

    def run(rank):
        barrier = WORLD.barrier()
        barrier.wait()
        assert barrier.get_future().done()
        assert scripted_wait(barrier) == []
        x = torch.tensor(rank)
        work = dist.isend(x, 0) if rank else dist.irecv(x, 1)
        outputs = scripted_wait(work)
        return x.item() if rank else outputs[0].item()

    assert dist.run_local(run, 2, backend) == [1, 1]


def test_a_future_carries_the_error_of_its_call(backend):
    scripted_wait = dist.jit.script(wait_in_script)

    def run(rank):
        work = WORLD.allreduce([torch.ones(4 + rank)])
        for wait in (scripted_wait, wait_in_script, lambda work: work.result()):
            with raises("Mismatch"):
                wait(work)
        return work.is_completed()

    assert dist.run_local(run, 2, backend) == [True, True]


def test_a_work_is_true_as_ported_programs_expect():
    assert dist.run_local(lambda _: bool(dist.barrier(async_op=True)), 1) == [True]


def read_on_both_sides(y: torch.Tensor, work: dist.Work) -> tuple[torch.Tensor, torch.Tensor]:
    before = y * 3
    work.wait()
    return before, y * 3


def read_around_all(y: torch.Tensor, work: dist.Work) -> tuple[torch.Tensor, torch.Tensor]:
    before = y * 3
    dist.wait_all([work])
    return before, y * 3


@pytest.mark.parametrize("function", [read_on_both_sides, read_around_all])
def test_a_script_reads_again_after_waiting_for_a_work_that_it_was_given(function):
    scripted = dist.jit.script(function)

    def run(rank):
        results = []
        for _ in range(4):
            y = torch.ones(1)
            time.sleep(0.05 * rank)
            results.append(scripted(y, dist.all_reduce(y, async_op=True))[1].item())
        return results

    assert dist.run_local(run, 2) == [[6] * 4] * 2
