"""The double behaves as CUDA and NCCL do. All that is not marked must hold on a GPU too."""

import ctypes
import os
import signal
import threading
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


def sum_against_max(rank):
    x = torch.full((4,), rank + 1.0, device="cuda")
    c10d.all_reduce(x, (c10d.ReduceOp.SUM, c10d.ReduceOp.MAX)[rank])
    return x.tolist()


def test_calls_that_disagree_finish_without_an_error():
    assert gpus.run_with_torch(sum_against_max, 2, "nccl") != [[3] * 4, [2] * 4]


def reduce_nan(rank):
    x = torch.tensor([[torch.nan, 1.0], [2.0, torch.nan]][rank], device="cuda")
    results = [x.clone(), x.clone()]
    for result, op in zip(results, (c10d.ReduceOp.MIN, c10d.ReduceOp.MAX), strict=True):
        c10d.all_reduce(result, op)
    return [result.tolist() for result in results]


def test_min_and_max_drop_nan():
    assert gpus.run_with_torch(reduce_nan, 2, "nccl") == [[[2, 1], [2, 1]]] * 2


def first_use_waits(_rank):
    x, other = torch.ones(4, device="cuda"), torch.cuda.Stream()
    waited = []
    for _ in range(2):
        with torch.cuda.stream(other):
            gpus.occupy_the_stream(0.4)
        x.cumsum_(0)
        waited.append(other.query())
    return waited


def test_a_kernels_first_use_waits_for_other_streams():
    env = {"CUDA_MODULE_LOADING": "LAZY"}
    assert gpus.run_bare(first_use_waits, 1, env=env) == [[True, False]]


def abort_while_connecting(rank):
    def abort():
        c10d.group.WORLD.abort()
        processes.board().post("aborted")

    x = torch.ones(2, device="cuda")
    c10d.all_reduce(x)
    assert x.tolist() == [2, 2]
    if rank == 0:
        threading.Timer(0.2, abort).start()
        c10d.batch_isend_irecv([c10d.P2POp(c10d.irecv, x, 1)])
    time.sleep(60)


def test_a_communicator_that_does_not_block_can_be_aborted_at_any_time():
    with processes.Job(2) as job:
        arguments = (abort_while_connecting, "nccl", False, ())
        env = {"TORCH_NCCL_USE_COMM_NONBLOCKING": 1}
        first, _ = job.start_all(gpus.on_gpu, gpus.initialised_by_torch, arguments, env=env)
        wait_until(lambda: job.board.has("aborted") or first.is_done(), 20, "the abort")
        assert job.board.has("aborted"), first.result()


@pytest.mark.double
@pytest.mark.skipif(torch.__version__ >= "2.16", reason="torch's abort waits for the call to end")
def test_an_abort_while_a_thread_is_inside_a_blocking_call_crashes():
    with processes.Job(2) as job:
        arguments = (abort_while_connecting, "nccl", False, ())
        first, _ = job.start_all(gpus.on_gpu, gpus.initialised_by_torch, arguments)
        assert first.exit_code() == -signal.SIGABRT


def count_then_fork(_rank):
    torch._C._cuda_getDeviceCount()
    if (child := os.fork()) == 0:
        runtime = ctypes.CDLL(
            None if gpus.is_double() else f"libcudart.so.{torch.version.cuda[:2]}"
        )
        os._exit(runtime.cudaMalloc(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(1)))
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def test_counting_devices_breaks_cuda_in_a_forked_child():
    initialization_error = 3
    with processes.Job(1) as job:
        assert job.start(0, count_then_fork).result() == initialization_error
