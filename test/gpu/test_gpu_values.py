"""CUDA tensors get the right values over NCCL, and over the CPU backends."""

import pytest
import torch

import dist_c10d as dist
from conformance import sampling
from conformance.member import Backend, Member, Promise
from conformance.suite import conform
from support import gpus
from support.errors import raises
from support.models import RowParallel, frozen, reloaded

pytestmark = [gpus.needs_gpu, pytest.mark.deadline(300)]

# NCCL matches messages in the order of its stream, which collectives share.
NOT_PROMISED = Promise.ARITHMETIC | Promise.ORDER | Promise.POLLING | Promise.TAGS
NCCL = Backend("nccl", exempt=NOT_PROMISED | Promise.ANY_SOURCE, device="cuda")


@gpus.needs_nccl
def test_nccl_conforms():
    gpus.run(conform, 2, "nccl", NCCL, within=280)


def make_every_call(_rank, backend):
    sampling.every_call(Member(backend))


@gpus.needs_nccl
def test_nccl_with_one_rank():
    gpus.run(make_every_call, 1, "nccl", NCCL)


def test_cuda_tensors_travel_over_the_cpu_backends(backend):
    gpus.run(make_every_call, 2, backend, Backend(backend, device="cuda"))


def mix_devices(rank):
    tensors = [torch.tensor([rank + 1.0], device=device) for device in ("cpu", "cuda", "cpu")]
    for x in tensors:
        dist.all_reduce(x)
        dist.barrier()
    return dist.get_backend(), [x.item() for x in tensors]


@gpus.needs_nccl
def test_auto_chooses_by_device():
    assert gpus.run(mix_devices, 2, "auto") == [("cpu:shm,cuda:nccl", [3, 3, 3])] * 2


def ask_for_what_nccl_lacks(rank):
    x, peer = torch.ones(2, device="cuda"), 1 - rank
    for call in (
        lambda: dist.send(x, peer, tag=1),
        lambda: dist.recv(x),
        lambda: dist.all_reduce(x.int(), "bxor"),
        lambda: dist.all_reduce(x.short()),
    ):
        with raises("Unavailable"):
            call()
    dist.all_reduce(x)
    return x.tolist()


@gpus.needs_nccl
def test_what_nccl_lacks_is_unavailable_and_harmless():
    assert gpus.run(ask_for_what_nccl_lacks, 2, "nccl") == [[2, 2]] * 2


def run_a_shard(rank):
    dist.new_group(name="tp")
    x = torch.arange(6.0, device="cuda")
    shard = RowParallel(rank).cuda()
    outputs = [model(x) for model in (reloaded(dist.jit.script(shard)), reloaded(frozen(shard)))]
    shard(x).sum().backward()
    return [y.tolist() for y in outputs], shard.weight.grad[:, 0].tolist()


@gpus.needs_nccl
def test_a_saved_shard_runs_and_trains():
    outputs = [(torch.arange(6.0) @ torch.arange(12.0).view(6, 2)).tolist()] * 2
    assert gpus.run(run_a_shard, 2, "nccl") == [(outputs, [0, 1, 2]), (outputs, [3, 4, 5])]
