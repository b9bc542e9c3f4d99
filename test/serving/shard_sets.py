"""Small sets of shards, and what their tests share."""

import contextlib
import os
from pathlib import Path
from typing import NamedTuple, Optional

import torch
from torch import Tensor, nn

import dist_c10d as dist
from dist_c10d import functional


class Pair(NamedTuple):
    scale: float
    shift: Tensor


class Scaled(nn.Module):
    """Rank r multiplies by r + 1, so a set of two multiplies by 3."""

    def __init__(self, rank, size=2):
        super().__init__()
        self.factor = nn.Parameter(torch.tensor(rank + 1.0))
        self.tp = dist.ProcessGroup("tp", rank, size)

    def forward(self, x):
        return functional.reduce_from_group(x * self.factor, self.tp)

    @torch.jit.export
    def mix(
        self,
        named: dict[str, Tensor],
        pair: Pair,
        sizes: list[int],
        extra: Optional[list[Tensor]] = None,
        word: str = "é",
        flip: bool = False,
    ):
        y = named[word] * pair.scale + pair.shift + sum(sizes)
        if extra is not None:
            for each in extra:
                y = y + each
        return {"y": self.forward(-y if flip else y)}, len(sizes)

    @torch.jit.export
    def fail(self, x: Tensor, ranks: list[int], is_early: bool):
        if is_early and self.tp.rank() in ranks:
            raise ValueError("the model's own words")
        y = self.forward(x)
        if self.tp.rank() in ranks:
            raise ValueError("the model's own words")
        return y

    @torch.jit.export
    def repeat(self, x: Tensor, times: int):
        for _ in range(times):
            x = self.forward(x) / 3
        return x


class Accumulating(Scaled):
    def __init__(self, rank, size=2):
        super().__init__(rank, size)
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total[:].add_(x * self.factor)
        return functional.reduce_from_group(self.total, self.tp)


def followers_of(pid=None):
    """By rank."""
    found = {}
    for children in Path(f"/proc/{pid or os.getpid()}/task").glob("*/children"):
        with contextlib.suppress(OSError):
            for child in children.read_text().split():
                words = Path(f"/proc/{child}/cmdline").read_text().split("\0")
                if words[0].endswith("dist-c10d-follow"):
                    found[int(words[words.index("--rank") + 1])] = int(child)
    return found


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False
