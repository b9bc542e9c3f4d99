"""tools/bench/against_mpi.py: that it runs, and judges rightly. No test here asks for any speed."""

# ruff: noqa: RUF001 - the table uses the multiplication sign

import importlib
import json
import shutil
import statistics
import sys
from xml.etree import ElementTree

import pytest
from programs import ROOT, output_of

pytest.importorskip("matplotlib", reason="the chart needs matplotlib")


def test_the_table_and_chart_come_from_the_turns(tmp_path):
    if not shutil.which("mpi_bench_openmpi"):
        pytest.skip("needs Open MPI")
    table = output_of(
        *[sys.executable, ROOT / "tools/bench/against_mpi.py", "--peers", "system"],
        *["--sizes", 4096, "--seconds", 0, "--turns", 3, "--touched-only"],
        *["--json", tmp_path / "report.json", "--chart", tmp_path / "chart.svg"],
        deadline=110,
    )
    cells = json.loads((tmp_path / "report.json").read_text())["touched"]
    assert len(cells) == 7
    mean = statistics.geometric_mean(
        sorted(cells[key]["ours"][i] / cells[key]["system"][i] for i in range(3))[1]
        for key in ("ping_pong 4096", "exchange 4096")
    )
    assert f"| {mean:.2f}× | at most 0.95× | {'yes' if mean <= 0.95 else '**no**'} |" in table
    labels = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert labels >= {"this machine's Open MPI", "dist_c10d", "reduce_scatter"}


@pytest.mark.parametrize(
    ("times", "verdicts"),
    [
        # The mean, the worst cell, DeepSpeed, and the functional form.
        ({}, [True, True, True, True]),
        ({"mpich": 11}, [False, True, True, True]),
        ({"mpich": 9}, [False, False, True, True]),
        ({"deepspeed": 6}, [False, True, False, True]),
        ({"functional": 16}, [True, True, True, False]),
    ],
)
def test_a_slow_result_misses_its_target(monkeypatch, times, verdicts):
    monkeypatch.syspath_prepend(ROOT / "tools/bench")
    bench = importlib.import_module("against_mpi")
    usual = {"ours": 10, "intel": 20, "mpich": 20, "deepspeed": 20, "functional": 14.5}
    cell = {name: [time] for name, time in {**usual, bench.EMPTY: 1, **times}.items()}
    assert [row.met for row in bench.judge({("all_reduce", 8): cell}, {})] == verdicts
