"""tools/bench/compare.py: that it runs, and judges rightly. No test here asks for any speed."""

# ruff: noqa: RUF001 - the table uses the multiplication sign

import importlib
import json
import re
import sys

import pytest
from programs import ROOT, output_of


def compare(folder, *options):
    outputs = ["--json", folder / "report.json"]
    quick = ["--sizes", 8, 4096, "--seconds", 0]
    table = output_of(
        sys.executable, ROOT / "tools/bench/compare.py", *outputs, *quick, *options, deadline=110
    )
    return table, json.loads((folder / "report.json").read_text())


def test_the_python_contenders_run(tmp_path):
    _, report = compare(tmp_path, "--only", "script", "--rounds", 1)
    assert {name: set(figures) for name, figures in report["medians"].items()} == {
        name: {"all_reduce 8", "all_reduce 4096"} for name in ("script", "stock gloo")
    }


def assert_rows_are_judged(report, count):
    """Each verdict follows from the figure and the limit that its row shows."""
    assert len(report["rows"]) == count
    for row in report["rows"]:
        figure, limit = (
            float(re.search(r"(-?[\d.]+)×", row[key])[1]) for key in ("figure", "target")
        )
        assert row["met"] == (figure <= limit) or abs(figure - limit) < 0.01, row


def test_every_form_of_a_call_has_a_row(tmp_path):
    _, report = compare(tmp_path, "--only", "forms", "eager", "--rounds", 1)
    assert_rows_are_judged(report, 15)


SMALL, LARGE = "all_reduce 8", f"all_reduce {16 << 20}"


def at_1_mib(**times):
    return {f"{name} {1 << 20}": time for name, time in times.items()}


@pytest.mark.parametrize(
    ("measure", "figures", "verdicts"),
    [
        ("script", [{SMALL: 1, LARGE: 10}, {SMALL: 99, LARGE: 30}], [False, True]),
        ("script", [{SMALL: 1}], [None]),
        ("forms", [{"blocking 8": 2, "async 8": 5, "classic 8": 5}], [False, True]),
        (
            "forms",
            [at_1_mib(blocking=10, functional=15, send_recv=15, allocation=4)],
            [True, False],
        ),
        (
            "eager",
            [{"add_ 8": 2, "async 8": 10, "eager:async 8": 15, "torch:async 8": 25}],
            [False, True],
        ),
        ("bfloat16", [{SMALL: 1, LARGE: 16}, {SMALL: 1, LARGE: 10}], [False]),
        ("crowded", [{"all_reduce 4096": 21}, {"all_reduce 4096": 10}], [False]),
        ("overhead", [{SMALL: 0.7, LARGE: 99}, {SMALL: 0.3, LARGE: 10}], [True]),
        ("overhead", [{SMALL: 0.9}, {SMALL: 0.3}], [False]),
        ("gloo", [{SMALL: 14, LARGE: 12}, {SMALL: 10, LARGE: 10}], [True, False]),
        ("demo", [{"ms per token": 11.5}, {"ms per token": 10}], [False]),
        ("smollm", [{"ms per token": 10.6}, {"ms per token": 10}], [False]),
        ("waiting", [{"percent of a core": 0.5}], [True]),
        ("waiting", [{"percent of a core": 1.5}], [False]),
        ("package", [{"package": 3.5, "C++": 1}], [False]),
        ("inputs", [{"unchecked": 1, "our loader": 2, "torch's loader": 4}], [True, False]),
        ("set", [{"script": 19, "package": 16}, {"script": 10, "package": 5}], [True, False]),
        ("exchange", [{"ours 8": 3, "MPI 8": 4}, {"MPI 8": 2}], [False]),
    ],
)
def test_figures_are_held_to_their_targets(monkeypatch, measure, figures, verdicts):
    monkeypatch.syspath_prepend(ROOT / "tools/bench")
    targets = importlib.import_module("targets")
    contenders = zip(targets.MEASURES[measure].contenders, figures, strict=False)
    samples = {name: [only_round] for name, only_round in contenders}
    assert [row.met for row in targets.judge([measure], samples)] == verdicts


def slowed(times, slow_key, factor):
    return [{key: time * (factor if key == slow_key else 1) for key, time in times.items()}]


FORMS = ["async", "functional", "classic", "send_recv", "isend_irecv"]
DOORS = [
    *(f"eager:{form}" for form in ["blocking", *FORMS]),
    *(f"torch:{form}" for form in ["blocking", "async", "isend_irecv"]),
    "c10d:functional",
]


@pytest.mark.parametrize(
    ("measure", "loop"), [*(("forms", form) for form in FORMS), *(("eager", d) for d in DOORS)]
)
def test_one_slow_form_misses_one_target(monkeypatch, measure, loop):
    monkeypatch.syspath_prepend(ROOT / "tools/bench")
    targets = importlib.import_module("targets")
    times = {f"{name} 8": 1 for name in ["blocking", "add_", *FORMS, *DOORS]}
    (contender,) = targets.MEASURES[measure].contenders
    for factor, misses in [(1, 0), (10, 1)]:
        rows = targets.judge([measure], {contender: slowed(times, f"{loop} 8", factor)})
        assert [row.met for row in rows].count(False) == misses


def test_contenders_are_compared_within_a_round(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tools/bench")
    targets = importlib.import_module("targets")
    # The machine speeds up in the middle of the second round. The contenders are equally fast.
    first, second = ([{SMALL: time} for time in times] for times in ([2, 2, 1], [2, 1, 1]))
    assert targets.ratios(first, second) == {SMALL: 1}
