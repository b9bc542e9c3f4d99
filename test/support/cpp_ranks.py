"""Makes a C++ program, by default interop_rank.cpp, a rank of a test's job."""

import os
import shutil

import pytest
import torch

from . import processes


def input_of(rank):
    """What the programs take as its input."""
    return torch.arange(4.0) + 10 * rank


def _become(_rank, command, output):
    with open(output, "w") as stdout, open(f"{output}.errors", "w") as stderr:
        os.dup2(stdout.fileno(), 1)
        os.dup2(stderr.fileno(), 2)
    os.execv(command[0], command)


class CppRank:
    def __init__(self, job, rank, *arguments, name="interop_rank", env=None):
        program = shutil.which(name) or pytest.skip(f"{name} is not on the PATH")
        self._output = job.board.folder / f"output-of-rank-{rank}"
        self._process = job.start(
            rank, _become, [program, *map(str, arguments)], self._output, env=env
        )

    def errors(self):
        return self._output.with_suffix(".errors").read_text()

    def tensors(self):
        """What it printed, as lists."""
        assert self._process.exit_code() == 0, self.errors()
        return [list(map(float, line.split())) for line in self._output.read_text().splitlines()]

    def error(self):
        assert self._process.exit_code() == 1, self.errors()
        return self.errors()


def on_two_cpp_ranks(mode, files):
    with processes.Job(2) as job:
        ranks = [CppRank(job, rank, mode, file) for rank, file in enumerate(files)]
        return [rank.tensors() for rank in ranks]
