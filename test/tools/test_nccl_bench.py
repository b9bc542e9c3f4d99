"""The benchmark for GPUs runs, and gives a figure for every call."""

import sys

import pytest
from programs import ROOT, output_of

from support import gpus


@pytest.mark.gpu
@pytest.mark.double
def test_it_prints_a_row_for_each_call():
    options = ["--ranks", 2, "--sizes", 8, "--rounds", 1, "--calls", 2]
    script = ROOT / "tools/bench/nccl.py"
    output = output_of(sys.executable, script, *options, env=gpus.environment(0, 2))
    title, _, *rows, _, collective, message = output.splitlines()
    assert "2 x CUDA double" in title
    assert len(rows) == 5
    assert all(float(figure) > 0 for row in rows for figure in row.split()[-4:])
    assert all(float(figure) > 0 for row in (collective, message) for figure in row.split()[1:3])
