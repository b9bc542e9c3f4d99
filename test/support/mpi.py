"""Runs a program under one of Debian's MPIs, on this host only."""

import os
import shutil
import subprocess

import pytest

OPTIONS = {"openmpi": ["--allow-run-as-root", "--oversubscribe"], "mpich": ["-hosts", "127.0.0.1"]}
VARIABLES = {
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "OMPI_MCA_pml": "ob1",
    "UCX_TLS": "self,sm",
    "OMP_NUM_THREADS": "1",
}


def output_of(command, env=None):
    """That of a launcher, which must succeed."""
    env = {**os.environ, **VARIABLES, **(env or {})}
    words = list(map(str, command))
    with subprocess.Popen(words, env=env, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            output, _ = launcher.communicate(timeout=110)
        finally:
            launcher.terminate()  # which, unlike a kill, takes the ranks along
    assert launcher.returncode == 0, output
    return output


def run(flavor, ranks, *command, env=None):
    mpirun = shutil.which(f"mpirun.{flavor}") or pytest.skip(f"needs mpirun.{flavor}")
    return output_of([mpirun, *OPTIONS[flavor], "-n", ranks, *command], env)
