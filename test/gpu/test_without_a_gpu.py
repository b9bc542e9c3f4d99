"""Where NCCL cannot run, asking for it gives the reason, and everything else works."""

import pytest
import torch

import dist_c10d as dist
from support import processes
from support.errors import raises

pytestmark = pytest.mark.skipif("nccl" in dist.available_backends(), reason="NCCL can run here")

REASON = r"\[dist_c10d:Unavailable\].*(GPU|CUDA|built)"


def ask_for_nccl_then_settle(_rank):
    with pytest.raises(RuntimeError, match=REASON):
        dist.init_process_group("nccl")
    assert not dist.is_initialized()
    dist.init_process_group()
    with pytest.raises(RuntimeError, match=REASON):
        dist.new_group(backend="NCCL", name="tp")
    total = dist.functional.all_reduce(torch.tensor(1), group=dist.new_group(name="tp"))
    dist.destroy_process_group()
    return total.item()


def test_nccl_is_unavailable_and_nothing_falls_back():
    with processes.Job(2) as job:
        job.start_all(ask_for_nccl_then_settle)
        assert job.results() == [2, 2]


def test_the_nccl_classes_script_but_make_no_group():
    @dist.jit.script
    def create() -> int:
        options = dist.ProcessGroupNCCLOptions(1_000, True)
        return dist.ProcessGroupNCCL(dist.HashStore(), 0, 1, options, "classic").size()

    with pytest.raises(RuntimeError, match=REASON):
        create()
    with raises("GroupNotFound"):
        dist.get_rank("classic")
