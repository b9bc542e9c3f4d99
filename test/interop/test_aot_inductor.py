"""An AOTInductor package finds its groups in a C++ program that has only created them."""

import pytest
import torch

import dist_c10d as dist
from support import processes
from support.cpp_ranks import input_of, on_two_cpp_ranks

pytestmark = pytest.mark.deadline(600)


class NamesOurGroups(torch.nn.Module):
    def forward(self, x):
        return dist.functional.all_reduce(x * 2) + 1, dist.functional.all_gather(x + 1, 0, "tp")


class PlainTorchDistributed(torch.nn.Module):
    def forward(self, x):
        summed, gathered = x * 2, x.new_empty(8)
        torch.distributed.all_reduce(summed)
        torch.distributed.all_gather_into_tensor(gathered, x + 1)
        return summed + 1, gathered


def save_package(module, path):
    """Returns the strings in the graph, among which are the groups' names."""
    program = torch.export.export(module, (input_of(0),))
    torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    return {arg for node in program.graph.nodes for arg in node.args if isinstance(arg, str)}


def export_both(_rank, folder):
    """One process exports for a job of two, on backends that have only a rank and a size."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("null", rank=0, world_size=2)
    dist.new_group(name="tp")
    assert {"world", "tp"} <= save_package(NamesOurGroups(), folder / "ours.pt2")
    dist.destroy_process_group()

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    assert "0" in save_package(PlainTorchDistributed(), folder / "plain.pt2")


@pytest.fixture(scope="module")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    with processes.Job(1) as job:
        job.start(0, export_both, folder).result(within=580)
    return folder


@pytest.mark.parametrize("package", ["ours.pt2", "plain.pt2"])
def test_a_package_runs_on_two_cpp_processes(packages, package):
    summed = (input_of(0) + input_of(1)) * 2 + 1
    gathered = torch.cat([input_of(0), input_of(1)]) + 1
    outputs = on_two_cpp_ranks("package", [packages / package] * 2)
    assert outputs == [[summed.tolist(), gathered.tolist()]] * 2
