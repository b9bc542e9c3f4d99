"""Python and C++ share groups and files."""

import pytest
import torch

import dist_c10d as dist
from support import processes
from support.cpp_ranks import CppRank, input_of, on_two_cpp_ranks
from support.errors import raises

WEIGHT = torch.arange(16.0).view(8, 2)
OUTPUT = (torch.cat([input_of(0), input_of(1)]) @ WEIGHT).tolist()


class Shard(torch.nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.weight = torch.nn.Parameter(WEIGHT.chunk(2)[rank].clone())
        self.tp = dist.ProcessGroup("tp", rank=rank, size=2)

    def forward(self, x):
        self.tp.barrier().wait()
        dist.barrier(self.tp)
        return dist.functional.reduce_from_group(x @ self.weight, self.tp)


@pytest.fixture(params=["scripted", "frozen"])
def shards(request, tmp_path):
    paths = [tmp_path / f"shard{rank}.pt" for rank in range(2)]
    for rank, path in enumerate(paths):
        module = dist.jit.script(Shard(rank)).eval()
        (dist.jit.freeze(module) if request.param == "frozen" else module).save(path)
    return paths


def join():
    dist.init_process_group()
    dist.new_group(name="tp")


def talk(rank):
    """The Python side of `talk` in interop_rank.cpp."""
    join()
    summed, received = input_of(rank), torch.empty(4)
    dist.all_reduce(summed, group="tp")
    dist.share(torch.tensor([[7, 8, 9]], dtype=torch.int16), rank)
    gathered = dist.functional.all_gather(input_of(rank), 0, "tp")
    dist.send_recv(input_of(rank), 1 - rank, received, 1 - rank)
    with raises("Mismatch", "sum", "max"):
        dist.all_reduce(summed, "sum", "tp")
    dist.ProcessGroup("tp").rebuild()
    largest = dist.functional.all_reduce(input_of(rank), "max", "tp")
    dist.destroy_process_group()
    return [x.tolist() for x in (summed, gathered, received, largest)]


@pytest.mark.parametrize("python_rank", [0, 1])
def test_a_python_rank_and_a_cpp_rank_share_groups(python_rank):
    inputs = [input_of(rank).tolist() for rank in range(2)]
    summed, gathered = [10, 12, 14, 16], inputs[0] + inputs[1]
    with processes.Job(2) as job:
        cpp = CppRank(job, 1 - python_rank, "talk")
        python = job.start(python_rank, talk)
        assert cpp.tensors() == [summed, [7, 8, 9], gathered, inputs[python_rank], inputs[1]]
        assert python.result() == [summed, gathered, inputs[1 - python_rank], inputs[1]]


def test_shards_saved_by_python_run_in_cpp(shards):
    assert on_two_cpp_ranks("script", shards) == [[OUTPUT]] * 2


def serve(rank, shards):
    join()
    output = dist.load(shards[rank])(input_of(rank)).tolist()
    dist.destroy_process_group()
    return output


def test_one_shard_runs_in_python_and_the_other_in_cpp(shards):
    with processes.Job(2) as job:
        cpp = CppRank(job, 0, "script", shards[0])
        assert job.start(1, serve, shards).result() == OUTPUT
        assert cpp.tensors() == [OUTPUT]


def test_cpp_refuses_swapped_shards(shards):
    with processes.Job(2) as job:
        for rank in [CppRank(job, rank, "script", shards[1 - rank]) for rank in range(2)]:
            assert "[dist_c10d:WrongShard]" in rank.error()
