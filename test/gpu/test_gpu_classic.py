"""The classic ProcessGroupNCCL class, from script."""

import io

import pytest
import torch

import dist_c10d as dist
from support import gpus
from support.errors import raises
from support.models import to_bytes

pytestmark = pytest.mark.gpu


def create(path: str, rank: int, size: int, high_priority: bool):
    options = dist.ProcessGroupNCCLOptions(60_000, high_priority)
    return dist.ProcessGroupNCCL(dist.FileStore(path, size), rank, size, options, "experts")


class Exchange(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group

    def forward(self, x):
        y = torch.empty_like(x)
        rows = [1] * self.group.size()
        self.group.alltoall_base(y, x + 10 * self.group.rank(), rows, rows).wait()
        return y


def exchange_through_a_saved_model(rank, size, path, high_priority):
    group = dist.jit.script(create)(path, rank, size, high_priority)
    archive = to_bytes(dist.jit.script(Exchange(group)))
    x = torch.arange(size, device="cuda")
    result = dist.load(io.BytesIO(archive))(x).tolist()

    dist.destroy_process_group()
    store = dist.HashStore()
    dist.frontend().new_process_group_helper(1, 0, [], "gloo", store, "experts", 0)
    with raises("InvalidArgument", "experts"):
        dist.load(io.BytesIO(archive))(x[:1])
    return result


@pytest.mark.parametrize(("size", "high_priority"), [(1, False), (2, False), (2, True)])
def test_a_group_is_made_saved_and_found_again_by_name(size, high_priority, tmp_path):
    path = str(tmp_path / "store")
    results = gpus.run_bare(exchange_through_a_saved_model, size, size, path, high_priority)
    assert results == [[10 * r + rank for r in range(size)] for rank in range(size)]
