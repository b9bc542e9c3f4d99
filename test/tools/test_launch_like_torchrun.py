"""dist-c10d launch, on the command lines that people have for torchrun."""

import os
import subprocess
import sys

import pytest
import torch.distributed.run
from programs import output_of, run

REPORT = """
import os, sys
print(*(os.environ[name] for name in os.environ["SHOW"].split()), *map(repr, sys.argv[1:]))
"""
DRIVER = """
#include <stdlib.h>
int cuInit(unsigned flags) { return atoi(getenv("GPUS")) == 0 ? 100 : 0; }
int cuDeviceGetCount(int* count) { *count = atoi(getenv("GPUS")); return 0; }
"""


@pytest.fixture
def launch(tmp_path):
    """Runs in a folder that has train.py, and returns what the ranks say of the variables."""
    (tmp_path / "train.py").write_text(REPORT)

    def lines(arguments, show="RANK WORLD_SIZE", **env):
        command = ["dist-c10d", "launch", *arguments.split(" ")]
        output = output_of(*command, cwd=tmp_path, env={"SHOW": show, **env})
        return sorted(line.partition(" ")[2] for line in output.splitlines())

    return lines


@pytest.mark.parametrize(
    "arguments",
    [
        "-n 2 train.py",
        "-np 2 ./train.py",
        "--nproc_per_node=2 -m train",
        "--nproc-per-node 2 --module train",
        "--standalone --nnodes=1 --nproc-per-node=2 train.py",
        "--nnodes=1:1 --nproc-per-node=2 train.py",
        "--rdzv-backend=c10d --rdzv-endpoint=localhost:0 --nproc-per-node=2 train.py",
        "-n 2\r --master-addr localhost\r train.py\r",
        "-n 2 train.py \r",
        "-n 2 ~/train.py",
    ],
    ids=repr,
)
def test_two_ranks_of_a_python_program(launch, arguments, tmp_path):
    assert launch(arguments, HOME=tmp_path) == ["0 2", "1 2"]


def test_one_rank_is_the_default_and_the_program_keeps_its_own_options(launch):
    assert launch("train.py -np 3 -m a\r --tee b\r") == ["0 1 '-np' '3' '-m' 'a\\r' '--tee' 'b'"]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--master-addr localhost\r --master_port 1234\r", "0 localhost 1234"),
        ("--rdzv-endpoint head:1234 --nnodes 2 --node_rank 1", "1 head 1234"),
        ("--rdzv_backend static --rdzv_endpoint head --nnodes 2", "0 head 29500"),
        ("--rdzv-endpoint [::1]:1234", "0 ::1 1234"),
    ],
    ids=repr,
)
def test_where_the_ranks_meet(launch, arguments, expected):
    assert launch(f"{arguments} train.py", "RANK MASTER_ADDR MASTER_PORT") == [expected]


def test_standalone_takes_a_free_port_whatever_else_is_said(launch):
    (line,) = launch("--standalone --rdzv-endpoint head:1 train.py", "MASTER_ADDR MASTER_PORT")
    assert line.split()[0] == "127.0.0.1" and int(line.split()[1]) > 1023


def test_the_jobs_name_and_role(launch):
    assert launch("--rdzv-id 7 --role actor train.py", "TORCHELASTIC_RUN_ID ROLE_NAME") == [
        "7 actor"
    ]


def test_options_from_the_environment_as_kubeflow_sets_them(launch):
    pet = {"PET_NNODES": "2:2", "PET_NPROC_PER_NODE": 2, "PET_NODE_RANK": 1}
    assert launch("train.py", **pet) == ["2 4", "3 4"]
    assert launch("-n 1 train.py", **pet) == ["1 2"]


def test_which_python_runs_a_file(launch, tmp_path):
    assert launch("-m train", PYTHON_EXEC="echo") == ["-u -m train"]
    script = tmp_path / "own.py"
    script.write_text("#!/bin/sh\necho by itself\n")
    script.chmod(0o755)
    assert launch("./own.py") == launch("--no-python ./own.py") == ["by itself"]
    script.write_bytes(f"#!{sys.executable}\r\nprint('with CRLF')\r\n".encode())
    assert launch("./own.py") == ["with CRLF"]
    assert run("dist-c10d", "launch", "--no_python", tmp_path / "train.py").returncode == 126


def test_a_rank_for_each_gpu_or_cpu(launch, tmp_path):
    compile_driver = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(compile_driver, input=DRIVER, text=True, check=True, timeout=60)
    cpus = len(os.sched_getaffinity(0))
    cases = [("gpu", 3, 3), ("auto", 3, 3), ("auto", 0, cpus), ("cpu", 3, cpus)]
    for kind, gpus, ranks in cases:
        lines = launch(
            f"-n {kind} --no-python printenv WORLD_SIZE", LD_LIBRARY_PATH=tmp_path, GPUS=gpus
        )
        assert lines == [str(ranks)] * ranks
    result = run(
        "dist-c10d", "launch", "-n", "gpu", "true", env={"LD_LIBRARY_PATH": tmp_path, "GPUS": 0}
    )
    assert result.returncode == 2 and "finds no GPU" in result.stderr


def test_every_option_of_torchruns_is_taken_or_refused_by_name():
    taken = output_of("dist-c10d", "launch", "--help")
    actions = torch.distributed.run.get_args_parser()._actions
    lacking = [
        action
        for action in actions
        if action.option_strings and f"{max(action.option_strings, key=len)}" not in taken
    ]
    assert len(lacking) > 5
    for action in lacking:
        name = max(action.option_strings, key=len)
        for spelling in action.option_strings:
            value = [] if action.nargs == 0 else ["3"]
            result = run("dist-c10d", "launch", spelling, *value, "train.py")
            assert result.returncode == 2
            assert f"{name} is an option of torchrun's that this launcher lacks" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("--nnodes 1:4", "--nnodes 1:4 is a range"),
        ("--nnodes 2 --rdzv-backend c10d", "--rdzv-backend c10d"),
        ("--rdzv-backend etcd", "--rdzv-backend etcd"),
        ("--nnodes 2 --standalone", "--standalone is for one host"),
        ("--rdzv-endpoint head:http", "must end in a port"),
        ("--nnodes 2 --rdzv-endpoint head:0", "must end in a port"),
        ("-m --no-python", "excludes"),
        ("--a\x1b[2J", "--a\\u001b[2J"),
        ("--a\x9b2J", "--a\\u009b2J"),
    ],
    ids=repr,
)
def test_what_it_cannot_do_is_named(arguments, complaint):
    result = run("dist-c10d", "launch", *arguments.split(), "train.py")
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
