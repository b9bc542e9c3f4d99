"""Writes a package that is nothing but a chain of small all-reduces, for package_bench.cpp."""

import sys

import torch

import dist_c10d as dist

CALLS = 100


class Chain(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.world = dist.ProcessGroup("world", size=2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for _ in range(CALLS):
            x = dist.functional.all_reduce(x, "max", self.world)
        return x


if __name__ == "__main__":
    dist.package(Chain(), (torch.zeros(2),), sys.argv[1], metadata={"calls": str(CALLS)})
