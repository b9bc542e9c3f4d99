"""Asking which backends there are changes nothing in the process."""

import ctypes
import os

import pytest
import torch

import dist_c10d as dist
from support import processes


def ask_then_fork(_rank):
    assert dist.is_gloo_available()
    assert "nccl" in dist.available_backends()
    if (child := os.fork()) == 0:
        try:
            os._exit(int(torch.ones(3, device="cuda").sum().item()))
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


@pytest.mark.gpu
def test_a_child_that_is_forked_afterwards_can_use_cuda():
    with processes.Job(1) as job:
        assert job.start(0, ask_then_fork).result() == 3


def has_nccl(_rank):
    return dist.is_nccl_available()


@pytest.mark.gpu
def test_nccl_is_unavailable_where_every_gpu_is_hidden():
    expected = {"": False, "-1": False, "99,0": False, "0": True, "0,99": True}
    with processes.Job(1) as job:
        for visible in expected:
            job.start(0, has_nccl, env={"CUDA_VISIBLE_DEVICES": visible})
        assert job.results() == list(expected.values())


def ask_then_look_for_mpi(_rank):
    return dist.is_mpi_available(), hasattr(ctypes.CDLL(None), "MPI_Init")


def test_no_mpi_enters_the_global_namespace():
    with processes.Job(1) as job:
        is_available, is_global = job.start(0, ask_then_look_for_mpi).result()
    if not is_available:
        pytest.skip("needs a build with MPI")
    assert not is_global
