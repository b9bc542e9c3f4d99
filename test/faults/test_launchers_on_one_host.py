"""Real launchers, alone and inside each other, for a user who has set nothing up."""

import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from support import mpi

PROGRAM = """
import os, sys, time, torch, dist_c10d as dist
late, *url = sys.argv[1:]
if str(dist.world_info().rank) == late:
    time.sleep(1)
try:
    dist.init_process_group(None, *url)
    total = dist.functional.all_reduce(torch.tensor(int(os.environ["VALUE"])))
    os.write(1, f"<{total.item()} from {dist.get_world_size()}>\\n".encode())
except RuntimeError as error:
    os.write(1, f"<{error}>\\n".encode())
"""


def mpirun(flavor):
    program = shutil.which(f"mpirun.{flavor}") or pytest.skip(f"needs mpirun.{flavor}")
    return [program, *mpi.OPTIONS[flavor], "-n"]


LAUNCHERS = {
    "torchrun": lambda: [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--no-python",
        "--standalone",
        "--nproc-per-node",
    ],
    "Open MPI": lambda: mpirun("openmpi"),
    "MPICH": lambda: mpirun("mpich"),
}


@pytest.fixture
def reports(tmp_path):
    def of_ranks(*launcher, late="none", url=(), value=1, **env):
        command = [*launcher, sys.executable, "-c", PROGRAM, late, *url]
        env |= {"DIST_C10D_KEY": "", "HOME": str(tmp_path), "VALUE": str(value)}
        return re.findall("<(.*)>", mpi.output_of(command, env))

    return of_ranks


@pytest.mark.parametrize("launcher", ["torchrun", "Open MPI"])
def test_a_job_starts(launcher, reports):
    assert reports(*LAUNCHERS[launcher](), 2) == ["2 from 2"] * 2


def test_two_jobs_under_mpich_make_two_worlds(reports):
    # While each waits for its late rank, the other job has one of that number.
    with ThreadPoolExecutor() as threads:
        jobs = [
            threads.submit(reports, *mpirun("mpich"), 2, late=late, value=value)
            for late, value in [(0, 1), (1, 10)]
        ]
    assert [job.result() for job in jobs] == [["2 from 2"] * 2, ["20 from 2"] * 2]


@pytest.mark.parametrize(
    ("launcher", "variable"), [("Open MPI", "OMPI_COMM_WORLD_SIZE=2"), ("MPICH", "PMI_SIZE=2")]
)
def test_variables_from_around_mpirun_are_refused(launcher, variable, reports, tmp_path):
    # They look just like those of a launcher inside it.
    around = {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "none"}
    errors = reports(*LAUNCHERS[launcher](), 2, url=[f"file://{tmp_path}/store"], **around)
    assert len(errors) == 2
    for error in errors:
        assert "InvalidArgument" in error and "WORLD_SIZE=1," in error and variable in error


def test_a_launcher_inside_mpirun_makes_a_world_of_its_own(reports):
    assert reports(*mpirun("openmpi"), 2, "dist-c10d", "launch", "-n", 1) == ["1 from 1"] * 2
