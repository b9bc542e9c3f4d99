"""That tools/bench/across_hosts.py runs. No test here asks for any speed."""

import shutil
import sys

import pytest
from programs import ROOT, output_of

import dist_c10d as dist
from support import hosts


def test_latency_and_delay_each_give_a_row_for_every_size_or_network():
    if not (shutil.which("mpi_bench_openmpi") and shutil.which("mpi_bench_mpich")):
        pytest.skip("needs both Open MPI and MPICH")
    if not dist.is_backend_available("ucx"):
        pytest.skip("needs UCX")
    hosts.cluster_of(1).close()
    quick = ["--only", "latency", "delay", "--rounds", 1, "--bytes", 1024, "--seconds", 0]
    table = output_of(sys.executable, ROOT / "tools/bench/across_hosts.py", *quick, deadline=110)
    assert table.count("over the faster MPI") == 3
    assert table.count("a small all_reduce") == 2
