"""dist-c10d itself, and its info and bench."""

import json
import shutil
import sys

import pytest
import torch
from programs import output_of, run

import dist_c10d as dist
from support import gpus

COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all"]
QUICK_BENCH = ["dist-c10d", "bench", "--seconds", 0]


@pytest.mark.parametrize("command", ["", "launch", "status", "info", "bench"])
def test_help(command):
    usage = output_of("dist-c10d", *command.split(), "--help")
    assert usage.startswith(f"usage: dist-c10d {command}")


def test_version():
    assert output_of("dist-c10d", "--version") == f"dist-c10d {dist.__version__}\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("", "expected a command"),
        ("lunch", 'unknown command "lunch"'),
        ("status tp", '"tp" is not a process id'),
        ("info more", 'unexpected argument "more"'),
        ("bench --sizes 4K,0", "--sizes: Value 0 not in range"),
        ("bench --sizes 4X", "--sizes: x unit not recognized"),
        ("bench --sizes 4K,,8", '--sizes: "4K,,8" has an empty item'),
        ("bench -c all_reduce,", '--collectives: "all_reduce," has an empty item'),
        ("bench --sizes 4K 8", 'unexpected argument "8"'),
        ("bench -c all_reduce,scan", "scan not in {all_reduce,"),
        ("bench --dtype float8", "float8 not in {bfloat16,"),
        ("bench --device tpu", "tpu not in {cpu,cuda}"),
        ("bench -n 1 -c ping_pong", "ping_pong needs at least 2 ranks"),
        ("launch -n 1 dist-c10d bench -n 3", "-n is 3, but the launcher started 1"),
    ],
)
def test_bad_usage_is_explained(arguments, complaint):
    result = run("dist-c10d", *arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr


def test_info_gives_versions_and_backends():
    versions, backends = output_of("dist-c10d", "info").split("backends:\n")
    assert versions.split()[:3] == ["dist_c10d", dist.__version__, "libtorch"]
    assert torch.__version__.startswith(versions.split()[3])
    states = dict(line.split(maxsplit=1) for line in backends.splitlines())
    assert states.keys() >= {"shm", "gloo", "nccl", "mpi", "null"}
    available = {name for name, state in states.items() if state == "available"}
    assert available == set(dist.available_backends())
    for name in states.keys() - available:
        verdict, reason = states[name].split(": ", 1)
        assert verdict == "unavailable" and reason


@pytest.mark.parametrize(
    ("backend", "ranks", "dtype"),
    [("shm", 3, "bfloat16"), ("shm", 1, "int8"), ("gloo", 2, "float32")],
)
def test_bench_reports_every_collective(backend, ranks, dtype):
    options = ["-n", ranks, "-b", backend, "--dtype", dtype, "--sizes", "24,96K", "--json"]
    report = json.loads(output_of(*QUICK_BENCH, *options))
    assert (report["backend"], report["ranks"], report["dtype"]) == (backend, ranks, dtype)
    results = report["results"]
    assert {(result["collective"], result["bytes"]) for result in results} == {
        (collective, size) for collective in COLLECTIVES for size in (24, 96 * 1024)
    }
    bus_factors = {"all_reduce": 2 * (ranks - 1) / ranks, "broadcast": 1}
    for result in results:
        bandwidth = result["bytes"] / result["time_us"] / 1e3
        factor = bus_factors.get(result["collective"], (ranks - 1) / ranks)
        assert result["wrong"] == 0
        assert result["algbw_gb_s"] == pytest.approx(bandwidth, rel=1e-4)
        assert result["busbw_gb_s"] == pytest.approx(bandwidth * factor, rel=1e-4)


@pytest.mark.parametrize("ranks", [2, 3])
def test_bench_times_messages_when_asked(ranks):
    options = ["-n", ranks, "-c", "ping_pong,exchange", "--sizes", "20,96K", "--json"]
    results = json.loads(output_of(*QUICK_BENCH, *options))["results"]
    assert [(row["collective"], row["bytes"], row["wrong"]) for row in results] == [
        (name, size, 0) for name in ("ping_pong", "exchange") for size in (20, 96 * 1024)
    ]


def test_a_repeated_option_counts_as_last_given():
    first = ["-n", 3, "-c", "all_reduce,all_gather", "-s", "8,16"]
    last = ["-n1", "--collectives=broadcast", "-s", "1k,2K"]
    report = json.loads(output_of(*QUICK_BENCH, "--json", *first, *last))
    assert report["ranks"] == 1
    assert [(row["collective"], row["bytes"]) for row in report["results"]] == [
        ("broadcast", 1024),
        ("broadcast", 2048),
    ]


def test_numbers_with_leading_zeros_are_decimal():
    report = json.loads(output_of(*QUICK_BENCH, "--json", "-n1", "-cbroadcast", "-s", "020,09K"))
    assert [row["bytes"] for row in report["results"]] == [20, 9 * 1024]
    launch = ["dist-c10d", "launch", "-n", "010", "--port", "02000", "--no-label"]
    assert output_of(*launch, "sh", "-c", "echo $MASTER_PORT") == "2000\n" * 10


def test_bench_prints_a_table_under_a_launcher():
    options = ["-c", "all_gather", "-s", "1K,1M"]
    output = output_of("dist-c10d", "launch", "-n", 2, "--no-label", *QUICK_BENCH, *options)
    assert "# all_gather: 2 ranks, backend cpu:shm" in output
    rows = [line.split() for line in output.splitlines() if not line.startswith("#")]
    assert [[row[column] for column in (0, 1, 5, 9)] for row in rows] == [
        ["1024", "256", "0", "0"],
        ["1048576", "262144", "0", "0"],
    ]


def test_bench_notices_wrong_sums(tmp_path):
    # Rank 1 makes the calls of a bench that has no time to spend, but adds 1000 to everything.
    (tmp_path / "spoiler.py").write_text("""
import torch, dist_c10d as dist
dist.init_process_group()
for step in ["call", "agree", *["agree", "call", "agree"] * 7, "call", "agree"]:
    if step == "call":
        dist.all_reduce(torch.full([16], 1000.0))
    else:
        dist.all_reduce(torch.zeros(1, dtype=torch.float64), "max")
dist.destroy_process_group()
""")
    script = f'[ $RANK = 0 ] && exec "$@"; exec "{sys.executable}" spoiler.py'
    ranks = ["sh", "-c", script, "sh", *QUICK_BENCH, "-c", "all_reduce", "-s", 64, "--json"]
    result = run("dist-c10d", "launch", "-n", 2, "--no-label", *ranks, cwd=tmp_path)
    assert result.returncode == 1
    assert "some results were wrong" in result.stderr
    assert [row["wrong"] for row in json.loads(result.stdout)["results"]] == [16]


def test_bench_names_an_unknown_backend():
    result = run(*QUICK_BENCH, "--backend", "pigeon")
    assert result.returncode == 1
    assert "[dist_c10d:InvalidArgument]" in result.stderr and "pigeon" in result.stderr


BENCH_ON_A_GPU = [*QUICK_BENCH, "--device", "cuda", "-b", "nccl", "-n", 1, "-s", "4K", "--json"]


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("dist-c10d"), reason="an offline build left the command out")
def test_bench_on_a_gpu():
    report = json.loads(output_of(*BENCH_ON_A_GPU, env=gpus.environment(0, 1)))
    assert {row["wrong"] for row in report["results"]} == {0}


@pytest.mark.skipif(gpus.nccl_can_run(), reason="NCCL can run here")
def test_bench_says_that_there_is_no_gpu():
    result = run(*BENCH_ON_A_GPU)
    assert result.returncode == 1
    assert "[dist_c10d:Unavailable]" in result.stderr
