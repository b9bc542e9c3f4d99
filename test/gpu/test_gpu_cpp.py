"""C++ programs, with no Python, on GPUs."""

import pytest
import torch

import dist_c10d as dist
from support import gpus, processes
from support.cpp_ranks import CppRank
from support.models import RowParallel

pytestmark = pytest.mark.gpu


def start(job, rank, *arguments):
    return CppRank(job, rank, *arguments, name="cuda_rank", env=gpus.environment(rank, 2))


def save_shard(rank, folder):
    dist.jit.script(RowParallel(rank).cuda()).save(f"{folder}/shard{rank}.pt")


def test_a_shard_with_cuda_weights_is_served(tmp_path):
    gpus.run_bare(save_shard, 2, tmp_path)
    weight = torch.arange(12.0).view(6, 2)
    expected = [((torch.arange(6.0) + request) @ weight).tolist() for request in range(3)]
    with processes.Job(2) as job:
        ranks = [start(job, rank, "serve", tmp_path / f"shard{rank}.pt") for rank in range(2)]
        assert [rank.tensors() for rank in ranks] == [expected] * 2


def test_a_program_exits_with_a_call_on_the_gpu():
    with processes.Job(2) as job:
        leaver, _ = (start(job, rank, "abandon") for rank in range(2))
        assert leaver.tensors() == [[2]]
        assert "dist_c10d" not in leaver.errors()
