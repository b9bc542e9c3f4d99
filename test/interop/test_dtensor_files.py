"""An exported model of DTensors can be saved, and its file is tied to its rank."""

import pytest
import torch
from torch import nn

import dist_c10d as dist
from support import processes
from support.errors import raises


def save_and_load(rank, folder, packages):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import parallel

    torch.distributed.init_process_group("dist_c10d")
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)), torch.randn(3, 4)
    expected = model(x)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh("cpu", (2,)), plan)
    program = torch.export.export(model, (torch.zeros(3, 4),))
    torch.export.save(program, folder / f"{rank}.pt2")
    dist.barrier()
    for loaded in (dist.load(folder / f"{rank}.pt2"), program.module()):
        torch.testing.assert_close(loaded(x), expected)
        with torch.inference_mode():
            torch.testing.assert_close(loaded(x), expected)
    if packages:
        package = dist.load(dist.package(model, (x,), folder / f"package{rank}.pt2"))
        torch.testing.assert_close(package(x), expected)
    with raises("WrongShard"):
        dist.load(folder / f"{1 - rank}.pt2")
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize("packages", [False, pytest.param(True, marks=pytest.mark.on_request)])
def test_a_parallelised_module_is_saved(tmp_path, packages):
    with processes.Job(2) as job:
        job.start_all(save_and_load, tmp_path, packages)
        job.results()
