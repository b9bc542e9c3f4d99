"""torch.compile runs in-place calls outside its graphs, or raises. It never miscompiles them."""

import pytest
import torch

import dist_c10d as dist
from support import processes

WORLD = dist.ProcessGroup("world")


def with_a_function(x):
    y = x + 1
    before = y * 2
    dist.all_reduce(y)
    return before + y * 2


def with_a_work(x):
    y = x + 1
    before = y * 2
    dist.all_reduce(y, group=WORLD, async_op=True).wait()
    return before + y * 2


def with_a_method(x):
    y = x + 1
    before = y * 2
    WORLD.allreduce([y]).wait()
    return before + y * 2


def compile_and_run(rank):
    x = torch.tensor([float(rank)])
    results = []
    for program in (with_a_function, with_a_work, with_a_method):
        compiled = torch.compile(program, backend="aot_eager")
        results.append([compiled(x).item() for _ in range(2)])
    torch.compiler.reset()
    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(with_a_function, backend="aot_eager", fullgraph=True)(x)
    return results


def test_in_place_calls_give_the_values_of_eager():
    assert processes.run(compile_and_run, 2) == [[[8, 8]] * 3, [[10, 10]] * 3]
