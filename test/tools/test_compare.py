"""tools/bench/compare.py: that it runs, and judges rightly. No test here asks for any speed."""

# ruff: noqa: RUF001 - the table uses the multiplication sign

import importlib
import json
import shutil
import statistics
import sys
from xml.etree import ElementTree

import pytest
from programs import ROOT, output_of


def compare(folder, *options):
    outputs = ["--json", folder / "report.json", "--chart", folder / "chart.svg"]
    quick = ["--sizes", 8, 4096, "--seconds", 0]
    table = output_of(
        sys.executable, ROOT / "tools/bench/compare.py", *outputs, *quick, *options, deadline=110
    )
    return table, json.loads((folder / "report.json").read_text())


def test_the_table_report_and_chart_come_from_medians(tmp_path):
    pytest.importorskip("matplotlib", reason="the chart needs matplotlib")
    if not (shutil.which("mpi_bench_openmpi") and shutil.which("mpi_bench_mpich")):
        pytest.skip("needs both Open MPI and MPICH")
    table, report = compare(tmp_path, "--only", "mpi", "--rounds", 2)
    ours, openmpi, mpich = (report["rounds"][name] for name in ("shm", "openmpi", "mpich"))
    assert len(ours[0]) == 10
    mean = statistics.geometric_mean(
        sum(ours[i][key] / min(openmpi[i][key], mpich[i][key]) for i in (0, 1)) / 2
        for key in ours[0]
    )
    assert f"| {mean:.2f}× | at most 0.9× | {'yes' if mean <= 0.9 else '**no**'} |" in table
    labels = set(ElementTree.parse(tmp_path / "chart.svg").getroot().itertext())
    assert labels >= {"Open MPI", "MPICH", "our shm, from C++", "reduce_scatter"}


def test_the_python_contenders_run(tmp_path):
    _, report = compare(tmp_path, "--only", "script", "--rounds", 1)
    assert {name: set(figures) for name, figures in report["medians"].items()} == {
        name: {"all_reduce 8", "all_reduce 4096"} for name in ("script", "stock gloo")
    }


SMALL, LARGE = "all_reduce 8", f"all_reduce {16 << 20}"


@pytest.mark.parametrize(
    ("measure", "figures", "verdicts"),
    [
        ("script", [{SMALL: 1, LARGE: 10}, {SMALL: 99, LARGE: 30}], [False, True]),
        (
            "mpi",
            [{SMALL: 1, LARGE: 16}, {SMALL: 4, LARGE: 99}, {SMALL: 9, LARGE: 10}],
            [True, False],
        ),
        ("mpi", [{SMALL: 1}, {SMALL: 1}, {SMALL: 2}], [False, True]),
        ("mpi", [{SMALL: 1}], [None]),
        ("bfloat16", [{SMALL: 1, LARGE: 16}, {SMALL: 1, LARGE: 10}], [False]),
        ("crowded", [{"all_reduce 4096": 21}, {"all_reduce 4096": 10}], [False]),
        ("overhead", [{SMALL: 0.7, LARGE: 99}, {SMALL: 0.3, LARGE: 10}], [True]),
        ("overhead", [{SMALL: 0.9}, {SMALL: 0.3}], [False]),
        ("gloo", [{SMALL: 14, LARGE: 12}, {SMALL: 10, LARGE: 10}], [True, False]),
        ("demo", [{"ms per token": 11.5}, {"ms per token": 10}], [False]),
        ("waiting", [{"percent of a core": 0.5}], [True]),
    ],
)
def test_figures_are_held_to_their_targets(monkeypatch, measure, figures, verdicts):
    monkeypatch.syspath_prepend(ROOT / "tools/bench")
    targets = importlib.import_module("targets")
    contenders = zip(targets.MEASURES[measure].contenders, figures, strict=False)
    samples = {name: [only_round] for name, only_round in contenders}
    assert [row.met for row in targets.judge([measure], samples)] == verdicts


def test_contenders_are_compared_within_a_round(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/bench")
    targets = importlib.import_module("targets")
    # The machine speeds up in the middle of the second round. The contenders are equally fast.
    first, second = ([{SMALL: time} for time in times] for times in ([2, 2, 1], [2, 1, 1]))
    assert targets.ratios(first, second) == {SMALL: 1}
