"""Exported and compiled models with CUDA tensors."""

import io

import pytest
import torch
from torch.utils.cpp_extension import CUDA_HOME

import dist_c10d as dist
from dist_c10d import functional
from support import gpus
from support.errors import raises
from support.models import edited

pytestmark = [pytest.mark.gpu, pytest.mark.deadline(400)]


class OnlyCalls(torch.nn.Module):
    """Rank 1's part. Inductor generates no kernel for it, which the double could not run."""

    def __init__(self):
        super().__init__()
        self.tp = dist.ProcessGroup("tp", size=2)
        self.weight = torch.nn.Buffer(torch.tensor([[4.0]], device="cuda"))

    def forward(self, x):
        total = functional.all_reduce(x, group=self.tp)
        first = functional.broadcast(x, 0, self.tp)
        dist.send(x, 0, self.tp)
        dist.barrier(self.tp)
        return total, first, functional.all_gather(self.weight, 0, self.tp)


DISAGREEMENTS = ["op", "dtype", "size", "root", "collective", "message's size"]


def answer(x, disagreement=None):
    """Rank 0's part."""
    odd = {"dtype": x.int(), "size": x.repeat(2)}.get(disagreement, x)
    if disagreement != "collective":
        functional.all_reduce(odd, "max" if disagreement == "op" else "sum", "tp")
    functional.broadcast(x, int(disagreement == "root"), "tp")
    dist.recv(x.repeat(2 if disagreement == "message's size" else 1), 1, "tp")
    dist.barrier("tp")
    functional.all_gather(torch.tensor([[5.0]], device="cuda"), 0, "tp")


def save(_rank, path, kind):
    x = torch.ones(2, device="cuda")
    if kind == "package":
        dist.package(OnlyCalls(), (x,), path)
    else:
        torch.export.save(torch.export.export(OnlyCalls(), (x,)), path)


def for_capability(path, old, new):
    entries = [f'"AOTI_COMPUTE_CAPABILITY": "{number}"'.encode() for number in (old, new)]
    return io.BytesIO(edited(path.read_bytes(), lambda _, data: data.replace(*entries)))


def serve(rank, path):
    device = torch.device("cuda", torch.cuda.current_device())
    tp = dist.new_group(name="tp")
    model = dist.load(path, map_location=device)
    if isinstance(model, dist.Package):
        built_for = model.metadata["AOTI_COMPUTE_CAPABILITY"]
        for other in (int(built_for) - 10, int(built_for) + 10):
            with raises("Unavailable", "compute capability"):
                dist.load(for_capability(path, built_for, other), map_location=device)
    x = torch.tensor([1.0, 10.0], device=device) * (rank + 1)
    for disagreement in DISAGREEMENTS:
        if rank == 0:
            answer(x)
        else:
            outputs = model(x)
            assert [y.device for y in outputs] == [device] * 3
            assert [y.tolist() for y in outputs] == [[3, 30], [1, 10], [[5], [4]]]
        dist.barrier(tp)
        dist.barrier()
        with raises("Mismatch", "rank 0", "rank 1"):
            answer(x, disagreement) if rank == 0 else model(x)
        tp.rebuild()
    if rank == 1:
        tp.shrink([0])
        with raises("WrongShard"):
            model(x)
    dist.barrier()


@pytest.mark.parametrize("kind", ["program", "package"])
def test_a_saved_model_runs_on_nccl_and_each_disagreement_is_a_mismatch(tmp_path, kind):
    if kind == "package" and CUDA_HOME is None:
        pytest.skip("AOTInductor needs the CUDA toolkit to compile for a GPU")
    gpus.run_bare(save, 1, tmp_path / "model.pt2", kind, within=300)
    gpus.run(serve, 2, "auto", tmp_path / "model.pt2")


def exchange(rank):
    x = (torch.arange(3.0, device="cuda") + 10 * rank).requires_grad_()
    rows, counts = functional.exchange(x, torch.tensor([[1, 2], [0, 3]][rank], device="cuda"))
    assert (rows.tolist(), counts.tolist()) == [([0], [1, 0]), ([1, 2, 10, 11, 12], [2, 3])][rank]
    (rows.sum() * (rank + 1) + functional.send_recv(x, 1 - rank, 1 - rank).sum()).backward()
    assert x.grad.tolist() == [[2, 3, 3], [3, 3, 3]][rank]


@pytest.mark.parametrize("backend", ["auto", "nccl", "shm"])
def test_exchange_and_send_recv(backend):
    gpus.run(exchange, 2, backend)
