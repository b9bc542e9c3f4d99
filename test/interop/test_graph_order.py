"""Random programs make the same calls, in the same order, in every form. Some results go unused."""

import importlib.util
import random
import sys

import pytest
import torch
import warm_ranks
from torch.fx.experimental.proxy_tensor import make_fx

import dist_c10d as dist
from support.models import recorded_calls

pytestmark = pytest.mark.deadline(900)

SIZE = 2
ranks = warm_ranks.fixture(SIZE, warm_ranks.initialise)

HEAD = """
import torch
import dist_c10d as dist
from dist_c10d import functional as F

class Program(torch.nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.g = dist.ProcessGroup("world", rank=rank, size=2)
        self.peer = 1 - rank

    def forward(self, v0):
"""

# The source of a step, and both ranks' results from both ranks' `x`, whose length is even.
STEPS = [
    ("{y} = {x} + 1", lambda a, b: (a + 1, b + 1)),
    ("{y} = F.all_reduce({x}, 'sum', self.g)", lambda a, b: (a + b, a + b)),
    ("{y} = F.all_reduce({x}, 'max', self.g)", lambda a, b: (a.maximum(b),) * 2),
    ("{y} = F.broadcast({x}, 1, self.g)", lambda a, b: (b, b)),
    ("{y} = F.all_reduce({x}, 'min', self.g.name())", lambda a, b: (a.minimum(b),) * 2),
    ("{y} = F.all_gather({x}, 0, self.g)[1::2]", lambda a, b: (torch.cat([a, b])[1::2],) * 2),
    (
        "{y} = F.reduce_scatter({x}, 'sum', 0, self.g).repeat(2)",
        lambda a, b: tuple(half.repeat(2) for half in (a + b).chunk(2)),
    ),
    ("{y} = F.send_recv({x}, self.peer, self.peer, self.g)", lambda a, b: (b, a)),
    (
        "{y} = {x} * F.all_reduce(torch.tensor([1.0]), 'sum', self.g)",
        lambda a, b: (2 * a, 2 * b),
    ),
    ("{y} = {x}.clone(); dist.all_reduce({y}, 'min', self.g)", lambda a, b: (a.minimum(b),) * 2),
    (
        "{y} = {x} * 1; dist.all_reduce({y}[1:], 'sum', self.g)",
        lambda a, b: tuple(torch.cat([own[:1], (a + b)[1:]]) for own in (a, b)),
    ),
    ("{y} = {x}.clone(); dist.broadcast({y}, 0, self.g)", lambda a, b: (a, a)),
    ("{y} = {x}; dist.barrier(self.g)", lambda a, b: (a, b)),
    (
        "{y} = torch.empty_like({x}); dist.send_recv({x}, self.peer, {y}, self.peer, self.g)",
        lambda a, b: (b, a),
    ),
]


def input_of(rank):
    return torch.arange(8.0) * (1 - 2 * rank) + 3 * rank


def generate(seed, steps):
    """The source, each rank's outputs, and how many steps make a call."""
    rng = random.Random(seed)
    values, lines, calls = [(input_of(0), input_of(1))], [], 0
    while len(lines) < steps:
        source, oracle = rng.choice(STEPS)
        # Calls of different lengths can be told apart.
        operand, length = rng.randrange(len(values)), rng.choice([2, 4, 6, 8])
        for _ in range(rng.choice([1, 1, 1, 2])):
            lines.append(source.format(x=f"v{operand}[:{length}]", y=f"v{len(values)}"))
            values.append(oracle(*(own[:length] for own in values[operand])))
            calls += "self.g" in source
    kept = rng.sample(range(1, len(values)), steps // 3)
    lines.append(f"return [{', '.join(f'v{i} + 0' for i in kept)}]")
    body = "".join(f"        {part}\n" for line in lines for part in line.split("; "))
    return HEAD + body, [[values[i][rank].tolist() for i in kept] for rank in range(SIZE)], calls


def module_from(source, path, rank):
    path.write_text(source)
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[path.stem] = module  # TorchScript finds the source through it.
    spec.loader.exec_module(module)
    return module.Program(rank)


def exported(module, **options):
    return torch.export.export(module, (input_of(0),), **options)


FORMS = {
    "script": lambda module, _: dist.jit.script(module),
    "trace": lambda module, _: dist.jit.trace(module, input_of(0), check_trace=False, strict=False),
    "export": lambda module, _: exported(module).module(),
    "strict export": lambda module, _: exported(module, strict=True).module(),
    "decomposed": lambda module, _: exported(module).run_decompositions().module(),
    "make_fx": lambda module, _: make_fx(module, tracing_mode="fake")(input_of(0)),
    "inductor": lambda module, _: torch.compile(module, fullgraph=True),
    "package": lambda module, path: dist.load(dist.package(module, (input_of(0),), f"{path}.pt2")),
}


def observe(model, rank):
    with recorded_calls() as calls:
        outputs = model(input_of(rank))
    return [output.tolist() for output in outputs], calls


def compare(rank, folder, seed, steps, forms):
    source, expected, count = generate(seed, steps)
    path = folder / f"program_{seed}_{rank}.py"
    eager = module_from(source, path, rank)
    outputs, calls = observe(eager, rank)
    assert outputs == expected[rank] and len(calls) >= count
    for form in forms:
        torch.compiler.reset()
        assert observe(FORMS[form](eager, path), rank) == (outputs, calls), form


@pytest.mark.parametrize("seed", range(3))
def test_without_inductor(ranks, tmp_path, seed):
    ranks.check(compare, tmp_path, seed, 15, list(FORMS)[:-2])


def test_with_inductor(ranks, tmp_path):
    ranks.check(compare, tmp_path, 3, 40, ["inductor"])


@pytest.mark.on_request
@pytest.mark.parametrize("seed", range(4, 12))
def test_in_every_form(ranks, tmp_path, seed):
    ranks.check(compare, tmp_path, seed, 40, list(FORMS))
