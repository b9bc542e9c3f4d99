"""Small results have an allocator of their own, which must not show."""

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

import dist_c10d as dist
from dist_c10d import functional
from support import processes


@pytest.mark.parametrize("count", [0, 1, 63, 64, 960, 961, 5000])
def test_a_result_is_an_ordinary_tensor(count):
    x = torch.arange(count).byte()
    results = dist.run_local(lambda rank: [functional.all_reduce(x) for _ in range(8)], 1)[0]
    assert [result.data_ptr() % 64 for result in results] == [0] * 8

    grown, shared, copied = results[:3]
    assert grown.resize_(count + 10_000)[:count].equal(x)
    assert shared.share_memory_().equal(x)
    assert copied._lazy_clone().add_(1).equal(x + 1)
    assert copied.equal(x)


def profiled_bytes(rank):
    x = torch.ones(24)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = functional.all_reduce(x)
    [call] = [event for event in profiler.events() if event.name == "dist_c10d::all_reduce"]
    assert call.cpu_memory_usage == result.nbytes


def test_the_profiler_counts_a_small_result():
    processes.run(profiled_bytes, 1)
