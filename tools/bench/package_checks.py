"""Writes one small model as a package that checks its inputs, and as one that does not."""

import sys

import torch

import dist_c10d as dist


class Step(torch.nn.Module):
    def forward(
        self, tokens: torch.Tensor, mask: torch.Tensor, state: torch.Tensor
    ) -> torch.Tensor:
        return state + (tokens * mask).sum()


if __name__ == "__main__":
    checked, unchecked = sys.argv[1:]
    example = (torch.ones(1, 4, dtype=torch.int64), torch.ones(1, 4), torch.ones(2, 3, 4))
    length = {1: torch.export.Dim("length", max=1024)}
    program = torch.export.export(Step(), example, dynamic_shapes=(length, length, None))
    dist.package(program, None, checked)
    torch._inductor.aoti_compile_and_package(program, package_path=unchecked)
