"""The benchmark for GPUs runs, and gives a figure for every call."""

import sys

import pytest
from programs import ROOT, output_of

from support import gpus


@pytest.mark.gpu
@pytest.mark.double
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_prints_a_row_for_each_call(ranks):
    options = ["--ranks", ranks, "--sizes", 8, "--rounds", 1, "--calls", 2]
    script = ROOT / "tools/bench/nccl.py"
    output = output_of(sys.executable, script, *options, env=gpus.environment(0, ranks))
    title, _, *rows = output.splitlines()
    assert f"{ranks} x CUDA double" in title
    assert len(rows) == 5
    assert all(float(figure) > 0 for row in rows for figure in row.split()[-4:])
