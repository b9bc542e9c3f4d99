"""Runs ranks on GPUs, or on the double: one each if there are enough, and otherwise shared."""

import ctypes
import os
from datetime import timedelta

import torch

import dist_c10d as dist

from . import processes

_LOOPBACK_ONLY = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",
}


class Counts(ctypes.Structure):
    """What this process has asked of the double."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            "copies",
            "kernels",
            "allocations",
            "synchronizations",
            "streams",
            "live_communicators",
        )
    )


def counts():
    return Counts.from_buffer_copy(Counts.in_dll(ctypes.CDLL(None), "cuda_double_counts"))


def is_double():
    return hasattr(ctypes.CDLL(None), "cuda_double_counts")


def nccl_can_run():
    return "nccl" in dist.available_backends()


def environment(rank, world_size, *, apart=False):
    """For NCCL. With `apart`, it takes each rank to be on a host of its own."""
    # A GPU takes seconds to load every kernel. On the double, a late load would hide a race.
    variables = {**_LOOPBACK_ONLY, "CUDA_MODULE_LOADING": "EAGER" if is_double() else "LAZY"}
    # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
    if apart or torch.cuda.device_count() < world_size:
        variables["NCCL_HOSTID"] = f"host-of-rank-{rank}"
    return variables


def claim(rank, *, apart=False):
    """Makes the rank's GPU the current device."""
    for name, value in environment(rank, int(os.environ["WORLD_SIZE"]), apart=apart).items():
        if name != "CUDA_MODULE_LOADING" or name not in os.environ:
            os.environ[name] = value
    torch.cuda.set_device(rank % torch.cuda.device_count())


def on_gpu(rank, fn, args):
    claim(rank)
    return fn(rank, *args)


def _initialised(rank, fn, backend, args):
    dist.init_process_group(backend, timeout=timedelta(seconds=60))
    result = fn(rank, *args)
    dist.destroy_process_group()
    return result


def initialised_by_torch(rank, fn, backend, bound, args):
    torch.distributed.init_process_group(
        backend,
        f"file://{processes.board().folder}/store",
        rank=rank,
        world_size=int(os.environ["WORLD_SIZE"]),
        device_id=torch.device("cuda", torch.cuda.current_device()) if bound else None,
        timeout=timedelta(seconds=60),
    )
    result = fn(rank, *args)
    torch.cuda.synchronize()
    torch.distributed.destroy_process_group()
    return result


def run_bare(fn, world_size, *args, env=None, within=100):
    """Runs `fn(rank, *args)` in processes that have a GPU but no group."""
    with processes.Job(world_size) as job:
        job.start_all(on_gpu, fn, args, env=env)
        return job.results(within)


def run(fn, world_size, backend, *args, **options):
    """Like `processes.run`."""
    return run_bare(_initialised, world_size, fn, backend, args, **options)


def run_with_torch(fn, world_size, backend, *args, bound=False, **options):
    """The same on torch.distributed's default group, which with `bound` is given a `device_id`."""
    return run_bare(initialised_by_torch, world_size, fn, backend, bound, args, **options)


def occupy_the_stream(seconds=0.1):
    """Keeps the current stream busy for about this long, so that what does not wait is early."""
    torch.cuda._sleep(int(seconds * 2e9))
