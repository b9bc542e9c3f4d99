"""Importing dist_c10d is all that it takes to export a model of DTensors."""

import torch
from torch import nn

from support import processes


def export_and_run(_rank):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, parallel

    torch.distributed.init_process_group("dist_c10d")
    mesh = init_device_mesh("cpu", (2,))
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)), torch.randn(3, 4)
    expected = model(x)
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, mesh, plan)
    for strict in (False, True):
        program = torch.export.export(model, (torch.zeros(3, 4),), strict=strict)
        torch.testing.assert_close(program.module()(x), expected)

    # This needs DTensor to find the specs in a list, which it cannot once they are constants.
    parts = [distribute_tensor(x, mesh, [placement]) for placement in (Shard(1), Replicate())]
    torch.testing.assert_close(torch.cat(parts, 1).full_tensor(), torch.cat([x, x], 1))
    torch.distributed.destroy_process_group()


def test_a_parallelised_module_exports_and_eager_dtensors_are_unharmed():
    with processes.Job(2) as job:
        job.start_all(export_and_run)
        job.results()
