"""Exported and compiled models with CUDA tensors."""

import io

import pytest
import torch
from torch.utils.cpp_extension import CUDA_HOME

import dist_c10d as dist
from dist_c10d import functional
from support import gpus, processes
from support.errors import raises
from support.models import edited

pytestmark = [pytest.mark.gpu, pytest.mark.deadline(400)]


class OnlyCalls(torch.nn.Module):
    """Inductor generates no kernel for it, which the double could not run."""

    def __init__(self):
        super().__init__()
        self.tp = dist.ProcessGroup("tp", size=2)
        self.weight = torch.nn.Buffer(torch.tensor([[4.0]], device="cuda"))

    def forward(self, x):
        total = functional.reduce_from_group(x, self.tp)
        dist.barrier(self.tp)
        return total, functional.all_gather(self.weight, 0, self.tp)


class Sender(torch.nn.Module):
    def forward(self, x):
        total = functional.all_reduce(x)
        first = functional.broadcast(x, 0)
        dist.send(x, 1)
        dist.barrier()
        return total, first


def save(_rank, path, kind, module=OnlyCalls):
    x = torch.ones(2, device="cuda")
    if kind == "package":
        dist.package(module(), (x,), path)
    else:
        torch.export.save(torch.export.export(module(), (x,)), path)


def for_capability(path, old, new):
    entries = [f'"AOTI_COMPUTE_CAPABILITY": "{number}"'.encode() for number in (old, new)]
    return io.BytesIO(edited(path.read_bytes(), lambda _, data: data.replace(*entries)))


def serve(rank, path):
    device = torch.device("cuda", torch.cuda.current_device())
    tp = dist.new_group(name="tp")
    model = dist.load(path, map_location=device)
    if isinstance(model, dist.files.Package):
        built_for = model.metadata["AOTI_COMPUTE_CAPABILITY"]
        for other in (int(built_for) - 10, int(built_for) + 10):
            with raises("Unavailable", "compute capability"):
                dist.load(for_capability(path, built_for, other), map_location=device)
    x = torch.tensor([1.0, 10.0], device=device) * (rank + 1)
    outputs = model(x)
    assert [y.device for y in outputs] == [device] * 2
    assert [y.tolist() for y in outputs] == [[3, 30], [[4], [4]]]
    dist.barrier()
    if rank == 0:
        tp.shrink([1])
        with raises("WrongShard"):
            model(x)


needs_toolkit = pytest.mark.skipif(
    CUDA_HOME is None, reason="AOTInductor needs the CUDA toolkit to compile for a GPU"
)


@pytest.mark.parametrize("kind", ["program", pytest.param("package", marks=needs_toolkit)])
def test_a_saved_model_runs_on_nccl(tmp_path, kind):
    gpus.run_bare(save, 1, tmp_path / "model.pt2", kind, within=300)
    gpus.run(serve, 2, "auto", tmp_path / "model.pt2")


def answer_the_sender(kind):
    """Makes the calls that match Sender's, but for one."""
    dtype = torch.int32 if kind == "dtype" else torch.float32
    x = torch.ones(4 if kind == "size" else 2, dtype=dtype, device="cuda")
    if kind != "collective":
        dist.all_reduce(x, "max" if kind == "op" else "sum")
    dist.broadcast(x, int(kind == "root"))
    dist.recv(x.repeat(2) if kind == "message's size" else x, 0)
    dist.barrier()


def disagree_with_a_package(rank, path):
    x = torch.ones(2, device="cuda")
    model = dist.load(path, map_location=x.device)
    for kind in ("op", "dtype", "size", "root", "collective", "message's size"):
        values = answer_the_sender(None) if rank == 1 else [y.tolist() for y in model(x)]
        processes.board().meet(kind, rank, range(2))
        with raises("Mismatch", "rank 0", "rank 1"):
            answer_the_sender(kind) if rank == 1 else model(x)
        dist.ProcessGroup("world").rebuild()
    return values


@needs_toolkit
def test_each_disagreement_with_a_package_is_a_mismatch(tmp_path):
    gpus.run_bare(save, 1, tmp_path / "model.pt2", "package", Sender, within=300)
    results = gpus.run(disagree_with_a_package, 2, "auto", tmp_path / "model.pt2")
    assert results[0] == [[2, 2], [1, 1]]


def exchange(rank):
    x = (torch.arange(3.0, device="cuda") + 10 * rank).requires_grad_()
    rows, counts = functional.exchange(x, torch.tensor([[1, 2], [0, 3]][rank], device="cuda"))
    assert (rows.tolist(), counts.tolist()) == [([0], [1, 0]), ([1, 2, 10, 11, 12], [2, 3])][rank]
    (rows.sum() * (rank + 1) + functional.send_recv(x, 1 - rank, 1 - rank).sum()).backward()
    assert x.grad.tolist() == [[2, 3, 3], [3, 3, 3]][rank]


@pytest.mark.parametrize("backend", ["auto", "nccl", "shm"])
def test_exchange_and_send_recv(backend):
    gpus.run(exchange, 2, backend)
