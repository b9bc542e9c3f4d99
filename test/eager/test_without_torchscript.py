"""Where torch has no TorchScript, all else works."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_the_package_works_and_jit_says_why_it_cannot():
    path = os.pathsep.join([str(HERE.parent), *sys.path])
    program = [sys.executable, HERE / "without_torchscript.py"]
    subprocess.run(program, env={**os.environ, "PYTHONPATH": path}, check=True, timeout=110)


@pytest.mark.parametrize("removal", ["del torch.classes", "torch.ops.dist_c10d = None"])
def test_one_missing_part_is_enough(removal):
    program = f"""
import torch
{removal}
import dist_c10d as dist
print(dist.run_local(lambda _: dist.barrier(async_op=True).wait(), 1))
dist.jit.script(print)
"""
    ended = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=110
    )
    assert ended.stdout == "[True]\n", ended.stderr
    assert "[dist_c10d:Unavailable] dist_c10d.jit.script needs TorchScript" in ended.stderr
