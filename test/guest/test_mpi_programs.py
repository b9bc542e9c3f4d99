"""Programs in C, Fortran, C++ and Python that own MPI, under Open MPI and MPICH alike."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import dist_c10d as dist
from support import mpi, processes
from support.errors import raises

HERE = Path(__file__).parent
FLAVORS = ["openmpi", "mpich"]


def pkg_config(*options):
    program = shutil.which("pkg-config") or pytest.skip("needs pkg-config")
    env = {**os.environ, "PKG_CONFIG_PATH": f"{dist.cmake_prefix_path}/lib/pkgconfig"}
    return subprocess.check_output([program, *options, "dist_c10d"], env=env, text=True).split()


def build(folder, compiler, *arguments):
    command = [shutil.which(compiler) or pytest.skip(f"needs {compiler}"), "-Wall", "-Werror"]
    command += [*arguments, *pkg_config("--cflags", "--libs"), "-o", "guest"]
    subprocess.run(command, cwd=folder, check=True, timeout=100)
    return folder / "guest"


def assert_told_of_the_abort(output, jobs):
    told = re.findall(r'(\d) of 2: \[dist_c10d:Aborted\] barrier.* "tp": rank 1 \(pid', output)
    assert sorted(told) == sorted(["0", "1"] * jobs), output


def test_c_starts_from_the_environment(tmp_path):
    program = build(tmp_path, "cc", "-std=c99", "-pedantic", HERE / "guest.c")
    assert_told_of_the_abort(mpi.output_of(["dist-c10d", "launch", "-n", 2, program]), jobs=1)


@pytest.mark.parametrize("flavor", FLAVORS)
def test_c_starts_two_partitions(tmp_path, flavor):
    program = build(tmp_path, f"mpicc.{flavor}", "-DWITH_MPI", HERE / "guest.c")
    assert_told_of_the_abort(mpi.run(flavor, 4, program), jobs=2)


@pytest.mark.parametrize("flavor", FLAVORS)
def test_fortran_starts_two_partitions(tmp_path, flavor):
    (folder,) = pkg_config("--variable=fortran_sources")
    sources = [f"{folder}/dist_c10d.f90", f"{folder}/dist_c10d_mpi.f90", HERE / "guest.f90"]
    program = build(tmp_path, f"mpif90.{flavor}", "-std=f2018", *sources)
    assert_told_of_the_abort(mpi.run(flavor, 4, program), jobs=2)


def run_cpp(flavor, backend):
    program = shutil.which(f"mpi_guest_{flavor}") or pytest.skip(f"needs mpicc.{flavor}")
    return sorted(mpi.run(flavor, 4, program, backend).splitlines())


SUMS = ["0 is 1, sum 2", "1 is 1, sum 4", "2 is 0, sum 2", "3 is 0, sum 4"]


@pytest.mark.parametrize("flavor", FLAVORS)
def test_cpp_needs_mpi_only_to_start(flavor):
    assert run_cpp(flavor, "auto") == SUMS + ["carried on"] * 4


@pytest.mark.skipif("mpi" not in dist.available_backends(), reason="this build found no MPI")
def test_the_mpi_backend_runs_on_a_partition_with_its_own_mpi_until_that_ends():
    other, own = sorted((run_cpp(flavor, "mpi") for flavor in FLAVORS), key=len)
    assert own[:4] == SUMS
    assert ["MPI_Finalize" in line for line in own[4:]] == [True] * 4
    assert len(other) == 4 and all(line.startswith("[dist_c10d:") for line in other)
    assert "Unavailable" in other[-1] and "built with" in other[-1]


class Communicator:
    """What `init_from_mpi` uses of mpi4py's, over the test's board."""

    def __init__(self, rank):
        self.rank, self.size, self.turn = rank, 2, 0

    def allgather(self, own):
        self.turn += 1
        processes.board().post(f"{self.turn}.{self.rank}", own)
        return [processes.board().read(f"{self.turn}.{rank}") for rank in range(2)]


def start_with_no_variables(rank):
    for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"):
        del os.environ[name]
    world = dist.init_from_mpi(Communicator(1 - rank), group_name="job")
    dist.barrier()
    return world.name(), dist.get_rank(), dist.world_info().master_addr


def test_python_starts_from_any_communicator():
    with processes.Job(2) as job:
        job.start_all(start_with_no_variables)
        assert job.results(60) == [("job", 1, "127.0.0.1"), ("job", 0, "127.0.0.1")]


def start_with_no_key_in_common(rank):
    os.environ["DIST_C10D_KEY"] = f"of rank {rank}"
    dist.init_from_mpi(Communicator(rank))
    dist.ProcessGroup("world").rebuild()
    return dist.functional.all_reduce(torch.tensor(rank + 1), group=dist.new_group()).item()


def test_hosts_need_no_key_in_common():
    with processes.Job(2, placement=[0, 1]) as job:
        job.start_all(start_with_no_key_in_common)
        assert job.results(60) == [3, 3]


class ElsewhereToo(Communicator):
    def allgather(self, own):
        return super().allgather(bytes([self.rank]) + own[1:] if self.turn == 0 else own)


def start_with_a_wrong_interface(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "absent0"
    with raises("StoreError", "rank 0 cannot open", "absent0"):
        dist.init_from_mpi(ElsewhereToo(rank))


def test_all_are_told_why_rank_0_cannot_serve():
    with processes.Job(2) as job:
        job.start_all(start_with_a_wrong_interface)
        job.results(60)


def test_python_starts_from_mpi4py():
    pytest.importorskip("mpi4py", reason="needs mpi4py")
    program = (
        "import dist_c10d as dist, torch; from mpi4py.MPI import COMM_WORLD as comm;"
        "dist.init_from_mpi(comm.Split(comm.rank % 2));"
        # In one write, so that the ranks' output cannot interleave.
        "print(f'{dist.functional.all_reduce(torch.tensor(comm.rank))} ', end='')"
    )
    assert sorted(mpi.run("openmpi", 3, sys.executable, "-c", program).split()) == ["1", "2", "2"]
