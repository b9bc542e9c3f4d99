"""The double behaves as CUDA and NCCL do. All that is not marked must hold on a GPU too."""

import ctypes
import signal
import time

import pytest
import torch
import torch.distributed as c10d
import torch_calls

from support import gpus, processes
from support.board import wait_until

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("size", [2, 4])
def test_stock_nccl_gives_the_right_values(size):
    gpus.run_with_torch(torch_calls.make_every_call, size, "nccl")


def race(_rank):
    x, other = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    x.add_(x).sum().item()
    gpus.occupy_the_stream(0.5)
    x += 1
    with torch.cuda.stream(other):
        early = x.tolist()
        other.wait_stream(torch.cuda.default_stream())
        return early, x.tolist()


def test_a_stream_that_does_not_wait_reads_the_old_value():
    assert gpus.run_bare(race, 1) == [([0] * 4, [1] * 4)]


def reuse_early(_rank):
    x, other = torch.ones(4, device="cuda"), torch.cuda.Stream()
    (x + 1).sum().item()
    with torch.cuda.stream(other):
        y = torch.empty_like(x)
        gpus.occupy_the_stream(0.5)
        torch.add(x, 1, out=y)
    del x
    torch.full((4,), 7.0, device="cuda")
    torch.cuda.synchronize()
    return y.tolist()


def test_memory_that_is_freed_too_early_is_overwritten():
    assert gpus.run_bare(reuse_early, 1) == [[8] * 4]


def read_device_memory(_rank):
    x = torch.ones(1, device="cuda")
    return ctypes.c_float.from_address(x.data_ptr()).value


def test_the_host_cannot_read_device_memory():
    with processes.Job(1) as job:
        assert job.start(0, read_device_memory).exit_code() == -signal.SIGSEGV


def fork_and_never_join(x):
    other = torch.cuda.Stream()
    other.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(other):
        x += 1


FORBIDDEN = {
    "stream synchronisation": lambda x, earlier: torch.cuda.current_stream().synchronize(),
    "device synchronisation": lambda x, earlier: torch.cuda.synchronize(),
    "query of a captured event": lambda x, earlier: (
        torch.cuda.current_stream().record_event().query()
    ),
    "query of an earlier event": lambda x, earlier: earlier.query(),
    "wait for an earlier event": lambda x, earlier: earlier.wait(),
    "unjoined stream": lambda x, earlier: fork_and_never_join(x),
}


def capture_with(_rank, forbidden):
    x = torch.ones(1, device="cuda") + 1
    earlier, graph = torch.cuda.current_stream().record_event(), torch.cuda.CUDAGraph()
    torch.cuda.set_stream(torch.cuda.Stream())
    graph.capture_begin()
    x += 1
    with pytest.raises(RuntimeError, match="captur"):
        FORBIDDEN[forbidden](x, earlier)
        graph.capture_end()
    processes.board().post("refused")
    time.sleep(60)  # libtorch cannot clean up after a broken capture.


@pytest.mark.parametrize("forbidden", FORBIDDEN)
def test_a_capture_refuses(forbidden):
    with processes.Job(1) as job:
        process = job.start(0, capture_with, forbidden)
        wait_until(lambda: job.board.has("refused") or process.is_done(), 60)
        assert job.board.has("refused"), process.result()


def both_receive_first(rank):
    x, y = torch.full((1 << 22,), float(rank), device="cuda"), torch.zeros(1 << 22, device="cuda")
    for call in (c10d.send, c10d.recv)[:: 1 - 2 * rank]:
        call(y, 1 - rank)  # Connects both directions.
    torch.cuda.synchronize()
    works = [c10d.irecv(y, 1 - rank), c10d.isend(x, 1 - rank)]
    time.sleep(0.5)
    processes.board().post(f"finished.{rank}", [work.is_completed() for work in works])
    time.sleep(60)


def test_messages_outside_a_group_run_one_after_another():
    with processes.Job(2) as job:
        job.start_all(
            gpus.on_gpu, gpus.initialised_by_torch, (both_receive_first, "nccl", False, ())
        )
        assert [job.board.read(f"finished.{rank}") for rank in range(2)] == [[False, False]] * 2


def abort_a_lone_call(rank):
    x = torch.ones(4, device="cuda")
    group = c10d.new_group()
    c10d.all_reduce(x, group=group)
    torch.cuda.synchronize()
    if rank == 1:
        return processes.board().read("aborted")
    c10d.all_reduce(x, group=group)
    time.sleep(0.2)
    was_stuck = not torch.cuda.current_stream().query()
    group.abort()
    processes.board().post("aborted")
    return was_stuck, x.tolist() == [4] * 4


def test_an_abort_ends_a_kernel_without_its_result():
    assert gpus.run_with_torch(abort_a_lone_call, 2, "nccl")[0] == (True, False)
