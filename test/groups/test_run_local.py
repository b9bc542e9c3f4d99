"""A whole job on the threads of one process."""

import threading

import pytest
import torch

import dist_c10d as dist
from dist_c10d import functional
from support import processes
from support.errors import raises


def test_each_rank_has_a_thread_and_a_world_of_its_own(backend):
    def describe(_rank):
        dist.barrier()
        return threading.get_ident(), dist.world_info()[:4], dist.get_backend()

    threads, worlds, backends = zip(*dist.run_local(describe, 3, backend), strict=True)
    assert len(set(threads)) == 3
    assert list(worlds) == [(rank, 3, rank, 3) for rank in range(3)]
    assert set(backends) == {backend}
    assert not dist.is_initialized()


def test_sixty_four_ranks():
    def exchange(rank):
        dist.new_mesh({"dp": 8, "tp": 8})
        x = torch.tensor([rank])
        column = functional.all_to_all_single(64 * rank + torch.arange(64))
        assert torch.equal(column, 64 * torch.arange(64) + rank)
        return [functional.all_reduce(x, group=group).item() for group in ("world", "tp", "dp")]

    grid = torch.arange(64).view(8, 8)
    assert dist.run_local(exchange, 64) == [
        [2016, grid[rank // 8].sum(), grid[:, rank % 8].sum()] for rank in range(64)
    ]


def start_a_sum(x: torch.Tensor) -> dist.Work:
    return dist.ProcessGroup("world").allreduce([x + dist.get_rank()])


def test_forked_tasks_share_their_ranks_frontend(backend):
    @dist.jit.script
    def in_a_task(x: torch.Tensor) -> tuple[int, int]:
        work = dist.jit.wait(dist.jit.fork(start_a_sum, x))
        total = dist.jit.wait(work.get_future())[0]
        # What follows a wait may resume on yet another thread.
        return int(total), dist.get_rank()

    results = dist.run_local(lambda _: in_a_task(torch.tensor(100)), 4, backend)
    assert results == [(406, rank) for rank in range(4)]


def block_in_tasks(_rank, world_size):
    @dist.jit.script
    def in_a_task(x: torch.Tensor) -> torch.Tensor:
        return dist.jit.wait(dist.jit.fork(functional.all_reduce, x))

    return dist.run_local(lambda _: in_a_task(torch.tensor(1)).item(), world_size)


def test_every_rank_blocks_in_a_forked_task_at_once():
    """That takes a thread of torch's pool for each, and only a new process can size the pool."""
    world_size = torch.get_num_interop_threads() + 2
    with processes.Job(1) as job:
        assert job.start(0, block_in_tasks, world_size).result(20) == [world_size] * world_size


def test_backward_and_its_hooks_share_their_ranks_frontend(backend):
    def step(rank):
        x = torch.ones(1, requires_grad=True)
        x.register_hook(lambda grad: grad + 100 * dist.get_rank())
        (functional.copy_to_group(x) * (rank + 1)).backward()
        return x.grad.item()

    assert dist.run_local(step, 3, backend) == [6, 106, 206]


def test_the_first_exception_ends_every_wait_and_is_raised_itself(backend):
    failure = KeyError("the first")
    ready, echoes = threading.Barrier(4), {}

    def work(rank):
        group = dist.new_group([0, 1])
        ready.wait()
        if rank == 3:
            raise failure
        try:
            [dist.barrier, lambda: dist.recv(torch.ones(1), 0, group), dist.new_group][rank]()
        except RuntimeError as echo:
            echoes[rank] = dist.error_kind(echo)
            raise

    with pytest.raises(KeyError) as caught:
        dist.run_local(work, 4, backend)
    assert caught.value is failure
    assert echoes == {0: "Aborted", 1: "Aborted", 2: "Aborted"}
    assert dist.run_local(lambda _: dist.get_rank(), 2, backend) == [0, 1]


def test_two_jobs_run_at_once():
    def inner(base):
        return dist.run_local(lambda r: functional.all_reduce(torch.tensor(base + r)).item(), 3)

    def outer(rank):
        return inner(100 * rank), dist.get_rank(), dist.get_world_size()

    assert dist.run_local(outer, 2) == [([3] * 3, 0, 2), ([303] * 3, 1, 2)]


def test_local_groups_stay_out_of_the_registry_of_c10d():
    def look_up(_rank):
        dist.new_group(name="local")
        with pytest.raises(RuntimeError, match="local"):
            torch._C._distributed_c10d._resolve_process_group("local")

    dist.run_local(look_up, 2)


def run_locally_inside_a_job(_rank):
    sizes = dist.run_local(lambda _: dist.get_world_size(), 3)
    return sizes, functional.all_reduce(torch.tensor(1)).item()


def test_the_groups_of_the_process_itself_are_left_alone():
    assert processes.run(run_locally_inside_a_job, 2) == [([3, 3, 3], 2)] * 2


@pytest.mark.parametrize("arguments", [(0,), (-1,), (2**32 + 1,), (2, "carrier-pigeon")])
def test_a_bad_job_is_refused(arguments):
    ran = []
    with raises("InvalidArgument"):
        dist.run_local(ran.append, *arguments)
    assert not ran
