"""A graph checks each rank and size that it has made a constant of, or is compiled again."""

import itertools

import pytest
import torch
import warm_ranks
from graph_forms import MEMBERS, Calling, compiled, exported, join, random
from torch.testing import assert_close

import dist_c10d as dist
from dist_c10d import functional
from support.errors import raises

pytestmark = pytest.mark.deadline(600)

ranks = warm_ranks.fixture(3, join)


def regroup(rank, members):
    dist.destroy_process_group("changing")
    dist.new_group(members if rank in members else [rank], name="changing")


def compile_and_regroup(rank):
    torch.compiler.reset()
    x = torch.arange(6.0)
    scatter = compiled(lambda x: functional.reduce_scatter(x, group="changing"))
    from_last = compiled(lambda x: functional.broadcast(x, 2, "changing"))
    divide = compiled(lambda x: x / dist.get_world_size("changing"))
    for members in ([0, 1, 2], [1, 2], [0, 2], [0, 1, 2]):
        regroup(rank, members)
        if rank in members:
            size = len(members)
            assert_close(scatter(x), (x * size).chunk(size)[members.index(rank)])
            assert_close(from_last(x + rank), x + 2)
            assert_close(divide(x), x / size)


def test_compiled_code_follows_a_group_that_changes(ranks):
    ranks.check(compile_and_regroup)


HANDLE = dist.ProcessGroup("changing")
# Each is right only for the rank or the size that it was exported with.
PLACED = [
    lambda x: functional.all_gather(x, group="changing"),
    lambda x: functional.reduce_scatter(x, group="changing", sizes=[1, 2, 3]),
    lambda x: functional.all_gather(x, group=HANDLE),
    lambda x: x + HANDLE.rank(),
    lambda x: x + dist.get_rank("changing"),
    lambda x: x / dist.get_world_size(group=HANDLE),
    lambda x: x + dist.get_group_rank("changing", 2),
    lambda x: x + dist.get_global_rank("changing", group_rank=0),
    lambda x: x + len(dist.get_process_group_ranks("changing")),
]


def export_and_regroup(rank):
    x = random(0, (6, 4))
    regroup(rank, [0, 1, 2])
    cases = list(itertools.product(PLACED, [False, True]))
    programs = [exported(Calling(fn), strict) for fn, strict in cases]
    for program, (fn, _) in zip(programs, cases, strict=True):
        assert_close(program(x), fn(x))
    anywhere = exported(Calling(lambda x: functional.all_reduce(x, group="changing")), False)

    regroup(rank, MEMBERS)
    if rank in MEMBERS:
        for program in programs:
            with raises("WrongShard"):
                program(x)
        assert_close(anywhere(x), 2 * x)


def test_an_exported_program_checks_the_ranks_and_sizes_that_it_depends_on(ranks):
    ranks.check(export_and_regroup)


def export_what_the_world_says(rank, folder):
    from torch.fx.experimental.proxy_tensor import make_fx

    x = torch.zeros(1)
    adding = Calling(lambda x: x + dist.world_info().rank + 10 * dist.world_info().size)
    for strict in (False, True):
        torch.export.save(torch.export.export(adding, (x,), strict=strict), folder / f"{rank}.pt2")
        dist.barrier()
        assert dist.load(folder / f"{rank}.pt2")(x).item() == 30 + rank
        with raises("WrongShard"):
            dist.load(folder / f"{(rank + 1) % 3}.pt2")
        dist.barrier()
    assert compiled(adding, fullgraph=False)(x).item() == 30 + rank

    frontend, by_script = dist.frontend(), torch.classes.dist_c10d.ProcessGroup("world")
    for question in [
        lambda: dist.world_info().local_rank,
        lambda: dist.world_info()[0],
        dist.get_node_local_rank,
        frontend.get_rank,
        lambda: frontend.world_info()[0],
        torch.classes.dist_c10d.frontend().get_world_size,
        torch.ops.dist_c10d.get_rank,
        by_script.rank,
    ]:
        asking = Calling(lambda x, question=question: x + question())
        with raises("InvalidArgument", "cannot check"):
            torch.export.export(asking, (x,))
        with raises("InvalidArgument", "cannot check"):
            make_fx(asking)(x)


def test_no_graph_keeps_a_rank_that_it_does_not_check(ranks, tmp_path):
    ranks.check(export_what_the_world_says, tmp_path)
