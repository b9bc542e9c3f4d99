"""Runs ranks on GPUs: one each if there are enough, and otherwise all on the first."""

import pytest
import torch

import dist_c10d as dist

from . import processes

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="torch sees no GPU")
needs_nccl = pytest.mark.skipif(
    "nccl" not in dist.available_backends(), reason="needs a GPU, and a build with NCCL"
)

_LOOPBACK_ONLY = {
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_NET": "Socket",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",
    "NCCL_RAS_ENABLE": "0",
}


def _on_gpu(rank, fn, args):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    return fn(rank, *args)


def _initialised(rank, fn, backend, args):
    dist.init_process_group(backend)
    result = fn(rank, *args)
    dist.destroy_process_group()
    return result


def start_all(job, fn, *args):
    """Like `job.start_all`, with each process's GPU made its current device."""
    for rank in range(job.world_size):
        env = dict(_LOOPBACK_ONLY)
        if torch.cuda.device_count() < job.world_size:
            # NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts.
            env["NCCL_HOSTID"] = f"host-of-rank-{rank}"
        job.start(rank, _on_gpu, fn, args, env=env)
    return job.processes[-job.world_size :]


def run(fn, world_size, backend, *args, within=100):
    """Like `processes.run`."""
    with processes.Job(world_size) as job:
        start_all(job, _initialised, fn, backend, args)
        return job.results(within)


def occupy_the_stream():
    """Keeps the current stream busy for about 0.1 s, so that work that does not wait is early."""
    torch.cuda._sleep(200_000_000)
