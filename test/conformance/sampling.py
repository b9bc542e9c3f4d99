"""Checks that draw their cases from call x op x dtype x shape x layout x way of calling."""

import dataclasses
import itertools
import random

import torch

import dist_c10d as dist

from . import calls, oracle
from .layouts import LAYOUTS
from .member import Member, Promise
from .registry import check
from .trial import Case, Trial

KIB = 1024
SHAPES = [(), (0,), (2, 0, 3), (1,), (7,), (3, 5), (4, 1, 2), (2, 3, 2, 3), (131,)]
# Where transports switch algorithm or start another chunk.
BOUNDARIES = [64, 4 * KIB, 8 * KIB, 64 * KIB, 256 * KIB]
# The calls that the others are built from.
PRIMITIVES = [
    calls.all_reduce,
    calls.reduce,
    calls.reduce_scatter,
    calls.broadcast,
    calls.all_gather,
    calls.gather,
    calls.scatter,
    calls.all_to_all_single,
    calls.pass_round_the_ring,
]


def draw_case(rng, backend, size, call, dtypes=oracle.DTYPES, **fixed):
    if call in calls.REDUCTIONS:
        # Others may divide before they add, which is exact only by a power of two.
        averages = backend.keeps(Promise.ARITHMETIC) or size.bit_count() == 1
        pairs = itertools.product([op for op in oracle.OPS if averages or op != "avg"], dtypes)
        op, dtype = rng.choice([pair for pair in pairs if backend.reduces(*pair)])
    else:
        op, dtype = None, rng.choice(dtypes)
    case = Case(
        call=call,
        dtype=dtype,
        op=op,
        shape=rng.choice(SHAPES),
        layouts=tuple(rng.choices(LAYOUTS, k=rng.choice([1, 3, 7]))),
        seed=rng.getrandbits(32),
        root=rng.randrange(size),
        asynchronous=rng.random() < 0.5,
        scripted=rng.random() < 0.25,
        global_ranks=rng.random() < 0.5,
        uneven=rng.random() < 0.5,
        stacked=rng.random() < 0.5,
    )
    return dataclasses.replace(case, **fixed)


class Sampler:
    """Runs random cases, the same on every member, and others for each size of group."""

    def __init__(self, member, topic):
        self.member = member
        self.rng = random.Random(f"{topic} {member.size}")

    def run(self, call, **fixed):
        case = draw_case(self.rng, self.member.backend, self.member.size, call, **fixed)
        Trial(self.member, case).finish()


@check(world_sizes=(1, 2, 3, 4, 5))
def every_call(member):
    sampler = Sampler(member, "calls")
    for call, _ in itertools.product(calls.CALLS, range(6)):
        sampler.run(call)


@check()
def every_call_in_every_layout(member):
    sampler = Sampler(member, "layouts")
    for call, layout in itertools.product(calls.CALLS, LAYOUTS):
        is_complex = layout == "conj" and member.backend.reduces("sum", torch.complex64)
        dtypes = [torch.complex64 if is_complex else torch.float32]
        sampler.run(call, dtypes=dtypes, shape=(2, 3, 2, 2), layouts=(layout,))


@check()
def every_dtype_is_moved(member):
    sampler = Sampler(member, "dtypes")
    moves = [call for call in calls.CALLS if call not in calls.REDUCTIONS]
    for dtype in oracle.DTYPES:
        for call in sampler.rng.sample(moves, 3):
            sampler.run(call, dtype=dtype, shape=(3, 5))


@check(world_sizes=(3,))
def every_op_on_every_dtype(member):
    sampler = Sampler(member, "ops")
    for op, dtype in itertools.product(oracle.OPS, oracle.DTYPES):
        if member.backend.reduces(op, dtype):
            # Long enough for both a vector loop and its tail.
            sampler.run(calls.all_reduce, op=op, dtype=dtype, shape=(131,))


@check()
def sizes_around_chunk_boundaries(member):
    sampler = Sampler(member, "boundaries")
    for call, boundary, excess in itertools.product(PRIMITIVES, BOUNDARIES, (-1, 0, 1)):
        dtype = sampler.rng.choice([torch.uint8, torch.bfloat16, torch.float32, torch.int64])
        dtype = dtype if member.backend.reduces("sum", dtype) else torch.float32
        sampler.run(call, dtypes=[dtype], shape=(boundary // dtype.itemsize + excess,))


@check()
def tensors_of_many_chunks(member):
    sampler = Sampler(member, "large")
    for call in PRIMITIVES:
        sampler.run(call, dtypes=[torch.float64], shape=(300_007,))
    sampler.run(calls.all_reduce, dtypes=[torch.float64], shape=(1_201, 1_009), op="sum")


@check(Promise.SUBGROUPS | Promise.ORDER, world_sizes=(3, 4, 5))
def random_programs_on_overlapping_groups(member):
    """All members walk one program, and each makes the calls of the groups that it is in."""
    rng = random.Random(f"programs {member.size}")
    teams = [sorted(rng.sample(member.ranks, rng.randint(2, member.size))) for _ in range(3)]
    teams.append(member.ranks[1:])
    groups = [dist.new_group(team, backend=member.backend.name) for team in teams]
    pending = []
    for _ in range(80):
        team, group = rng.choice(list(zip(teams, groups, strict=True)))
        case = draw_case(rng, member.backend, len(team), rng.choice(calls.CALLS))
        if group.rank() >= 0:
            pending.append(Trial(Member(member.backend, group), case))
    random.Random(member.rank).shuffle(pending)
    for trial in pending:
        trial.finish()
    for group in groups:
        dist.destroy_process_group(group)
