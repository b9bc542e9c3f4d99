"""What the tests of compiled and exported graphs share."""

import torch

import dist_c10d as dist
from support.models import reloaded_program

# "tp" leaves out rank 0 of three, so that global and group ranks differ.
MEMBERS = [1, 2]


def join(_rank):
    dist.init_process_group()
    dist.new_group(MEMBERS, name="tp")


def random(seed, shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def exported(module, strict):
    return reloaded_program(torch.export.export(module, (random(0, (6, 4)),), strict=strict))


def compiled(fn, fullgraph=True):
    return torch.compile(fn, fullgraph=fullgraph, backend="aot_eager")


class Calling(torch.nn.Module):
    def __init__(self, fn):
        super().__init__()
        self.fn = fn

    def forward(self, x):
        return self.fn(x)
