"""Calls keep their values and gradients in compiled and exported graphs, or are refused."""

import sys

import pytest
import torch
import warm_ranks
from graph_forms import MEMBERS, Calling, compiled, exported, join, random
from torch.testing import assert_close

import dist_c10d as dist
from dist_c10d import functional
from support import processes
from support.errors import raises

pytestmark = pytest.mark.deadline(600)

ranks = warm_ranks.fixture(3, join)


class EveryCall(torch.nn.Module):
    def __init__(self, me, tp="tp"):
        super().__init__()
        self.me = me
        self.tp = tp

    def forward(self, x):
        tp, uneven = self.tp, x[:, : 1 + 2 * self.me]
        return (
            functional.all_reduce(x, group=tp),
            functional.all_reduce(x.t(), "AVG", tp),
            functional.all_reduce(x.detach(), "max", tp),
            functional.all_gather(x, -1, tp),
            functional.all_gather(uneven, 1, tp, [1, 3]),
            functional.reduce_scatter(x, "avg", 0, tp),
            functional.reduce_scatter(x, "sum", 1, tp, [1, 3]),
            functional.broadcast(x, 1, tp),
            functional.broadcast(x, group=tp, group_src=1),
            functional.all_to_all_single(x, group=tp),
            functional.all_to_all_single(x[:4], [[1, 1], [3, 3]][self.me], [1, 3], tp),
            functional.shard_dim_all_to_all(x, 0, 1, tp),
            functional.copy_to_group(x, tp),
            functional.reduce_from_group(x, tp),
            functional.gather_from_group(x, -1, tp),
            functional.gather_from_group(uneven, 1, tp, [1, 3]),
        )


def every_call_unsharded(xs, me):
    """What member `me` gets, from both inputs. Detaching gives the tensor-parallel adjoints."""
    a, b = xs
    only_mine = [x if member == me else x.detach() for member, x in enumerate(xs)]
    return (
        a + b,
        (a + b).t() / 2,
        torch.maximum(a, b).detach(),
        torch.cat(xs, 1),
        torch.cat([a[:, :1], b[:, :3]], 1),
        ((a + b) / 2).chunk(2)[me],
        (a + b).split([1, 3], 1)[me],
        a,
        b,
        torch.cat([x.chunk(2)[me] for x in xs]),
        torch.cat([x[:4].split([1, 3])[me] for x in xs]),
        torch.cat(xs).chunk(2, 1)[me],
        xs[me].detach() + (a - a.detach()) + (b - b.detach()),
        sum(only_mine),
        torch.cat(only_mine, 1),
        torch.cat([only_mine[0][:, :1], only_mine[1][:, :3]], 1),
    )


def loss(outputs, me):
    return sum((y * random(100 * me + i, y.shape)).sum() for i, y in enumerate(outputs))


def assert_matches(module, unsharded, me, rows):
    xs = [random(-member, (rows, 4)).requires_grad_() for member in range(2)]
    sum(loss(unsharded(xs, member), member) for member in range(2)).backward()

    x = xs[me].detach().clone().requires_grad_()
    outputs = module(x)
    loss(outputs, me).backward()
    assert_close(outputs, unsharded(xs, me))
    assert_close(x.grad, xs[me].grad)
    assert torch.equal(x, xs[me])


FORMS = {
    "eager": lambda module: module,
    "export": lambda module: exported(module, strict=False),
    "strict export": lambda module: exported(module, strict=True),
    "compile": lambda module: torch.compile(module, fullgraph=True, backend="aot_eager"),
    "inductor": lambda module: torch.compile(module, fullgraph=True),
}


GROUPS = {
    "name": lambda _: "tp",
    "handle": lambda _: dist.ProcessGroup("tp"),
    "handle that expects": lambda me: dist.ProcessGroup("tp", me, 2),
}


def every_call(rank, form, group):
    if rank in MEMBERS:
        torch.compiler.reset()
        me = MEMBERS.index(rank)
        module = FORMS[form](EveryCall(me, GROUPS[group](me)))
        # A second shape makes Dynamo compile again, with a symbolic size.
        for rows in (6, 8) if form == "compile" else (6,):
            assert_matches(module, every_call_unsharded, me, rows)


@pytest.mark.parametrize(
    ("form", "group"),
    # A name and a handle become the same ops, as the next test shows.
    [
        *((form, "handle") for form in FORMS),
        ("compile", "name"),
        ("export", "name"),
        ("export", "handle that expects"),
    ],
)
def test_values_and_gradients(ranks, form, group):
    ranks.check(every_call, form, group)


def only_our_ops(rank):
    if rank in MEMBERS:
        program = torch.export.export(EveryCall(MEMBERS.index(rank)), (random(0, (6, 4)),))
        targets = [node.target for node in program.graph.nodes]
        namespaces = {target.namespace for target in targets if hasattr(target, "namespace")}
        assert namespaces == {"aten", "dist_c10d_graph"}, namespaces


def test_a_bare_name_becomes_the_ops_that_a_handle_does(ranks):
    ranks.check(only_our_ops)


class ReleasedOps(torch.nn.Module):
    """Uses each op that the programs exported by 0.1.0 name, as they do."""

    def __init__(self, me):
        super().__init__()
        self.me = me

    def forward(self, x):
        ops = torch.ops.dist_c10d_traced
        return (
            ops.all_reduce(x, "avg", "tp"),
            ops.all_gather(x, 2, "tp"),
            ops.reduce_scatter(x, "avg", 2, "tp"),
            ops.broadcast(x, 1, self.me, "tp"),
            ops.all_to_all(x[:4], [[1, 1], [3, 3]][self.me], [1, 3], "tp"),
            ops.copy_to_group(x, "tp"),
            ops.reduce_from_group(x[None], "tp")[0],
            ops.gather_from_group(x.t()[None], self.me, 2, "tp").flatten(0, 1).t(),
        )


def released_ops_unsharded(xs, me):
    results = every_call_unsharded(xs, me)
    return (sum(xs) / 2, torch.cat(xs), *(results[i] for i in (5, 8, 10, 12, 13, 14)))


def released_ops(rank, form):
    if rank in MEMBERS:
        torch.compiler.reset()
        me = MEMBERS.index(rank)
        assert_matches(FORMS[form](ReleasedOps(me)), released_ops_unsharded, me, 6)


@pytest.mark.parametrize("form", ["export", "compile"])
def test_the_ops_of_released_programs_keep_their_meaning(ranks, form):
    ranks.check(released_ops, form)


def unused_result(rank):
    @compiled
    def step(x):
        summed = functional.all_reduce(x)
        return summed if rank == 0 else x + 1

    assert step(torch.ones(1)).item() == (3 if rank == 0 else 2)


def test_a_call_runs_on_a_member_that_ignores_its_result(ranks):
    ranks.check(unused_result)


def with_torchs_op(rank, form):
    torch.compiler.reset()
    largest = torch.distributed.ReduceOp.MAX

    def calls(x):
        y = x.clone()
        dist.all_reduce(y, op=torch.distributed.ReduceOp.SUM)
        return functional.all_reduce(x, largest), y

    outputs = FORMS[form](Calling(calls))(torch.full((6, 4), rank + 1.0, dtype=torch.float64))
    assert [y.unique().item() for y in outputs] == [3, 6]


@pytest.mark.parametrize("form", list(FORMS)[:-1])
def test_torchs_reduce_ops_are_understood(ranks, form):
    ranks.check(with_torchs_op, form)


def emptied_registry(rank):
    store = torch.distributed.HashStore()
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    torch.distributed.destroy_process_group()
    gathered = compiled(lambda x: functional.all_gather(x))(torch.tensor([rank]))
    assert gathered.tolist() == [0, 1, 2]


def test_groups_are_found_after_torch_distributed_has_shut_down(ranks):
    ranks.check(emptied_registry)


def bad_arguments(rank):
    for kind, fn in [
        ("GroupNotFound", lambda x: functional.all_gather(x, group="absent")),
        ("InvalidArgument", lambda x: functional.broadcast(x)),
        ("InvalidArgument", lambda x: functional.reduce_scatter(x)),
        ("InvalidArgument", lambda x: functional.all_gather(x, sizes=[4, 4])),
        ("InvalidArgument", lambda x: functional.all_gather(x, sizes=[1, 1, 1])),
    ]:
        with raises(kind):
            torch.export.export(Calling(fn), (torch.ones(4),))

    from_nobody = torch.export.export(
        Calling(lambda x: functional.broadcast(x, 7)), (torch.ones(1),)
    )
    with raises("InvalidArgument", "rank 7"):
        from_nobody.module()(torch.ones(1))

    maximum = torch.export.export(
        Calling(lambda x: functional.all_reduce(x, "max")), (torch.ones(1),)
    )
    with raises("InvalidArgument", "max"):
        maximum.module()(torch.ones(1, requires_grad=True)).backward()


def test_bad_arguments_are_refused(ranks):
    ranks.check(bad_arguments)


def transformed(rank):
    if rank in MEMBERS:
        torch.compiler.reset()
        me = MEMBERS.index(rank)
        xs, ts = ([random(seed + member, (6, 4)) for member in range(2)] for seed in (0, 2))
        batches = [torch.stack(pair) for pair in zip(xs, ts, strict=True)]

        module = EveryCall(me)

        def linear(x):
            outputs = module(x)
            return outputs[:2] + outputs[3:]

        def expected(xs):
            outputs = every_call_unsharded(xs, me)
            return outputs[:2] + outputs[3:]

        both = expected(xs), expected(ts)
        assert_close(
            compiled(lambda x, t: torch.func.jvp(linear, (x,), (t,)))(xs[me], ts[me]), both
        )
        stacked = tuple(map(torch.stack, zip(*both, strict=True)))
        assert_close(compiled(torch.vmap(linear))(batches[me]), stacked)


def test_tangents_and_batches_pass_through_a_graph(ranks):
    ranks.check(transformed)


def varying_arguments(rank):
    """A second value makes Dynamo compile again, with a symbolic integer."""
    broadcast = compiled(lambda x, **source: functional.broadcast(x, **source))
    gather = compiled(lambda x, dim=0, sizes=None: functional.all_gather(x, dim, None, sizes))
    x = torch.full((1, 1, 1), rank)
    for i in range(3):
        assert broadcast(x, src=i).item() == broadcast(x, group_src=i).item() == i
        assert gather(x, i).size(i) == 3
    for first in (2, 3, 4):
        sizes = [first, 2, 2]
        gathered = gather(torch.full((sizes[rank],), rank), sizes=sizes)
        assert gathered.tolist() == [0] * first + [1, 1, 2, 2]


def test_roots_dimensions_and_sizes_may_vary(ranks):
    ranks.check(varying_arguments)


def around(reduce):
    """Reads a tensor alike before and after `reduce`, which tempts a compiler to read it once."""

    def program(x, group):
        y = x * 2
        before = y + 1
        reduce(y, group)
        return (y + 1) - before + x * 2 + 1

    return program


OTHER_CALLS = {
    "asynchronous": around(lambda y, group: dist.all_reduce(y, group=group, async_op=True).wait()),
    "method": around(lambda y, group: group.allreduce([y]).wait()),
    "frontend method": around(lambda y, group: dist.frontend().all_reduce(y, "sum", group)),
    "share": around(lambda y, group: y.copy_(sum(dist.share(y, r, group) for r in range(3)))),
}


def right_or_refused(rank, call, form):
    torch.compiler.reset()
    group, x = dist.ProcessGroup("world"), torch.tensor([10.0**rank])
    module = Calling(lambda x: OTHER_CALLS[call](x, group))
    if form == "export":
        with raises("InvalidArgument", "take the blocking functions"):
            torch.export.export(module, (x,))
    elif form == "fullgraph":
        with pytest.raises(torch._dynamo.exc.Unsupported):
            compiled(module)(x)
    else:
        with_breaks = compiled(module, fullgraph=False)
        assert [with_breaks(x * scale).item() for scale in (1, 2)] == [223, 445]
    assert functional.all_reduce(x).item() == 111


@pytest.mark.parametrize("form", ["compile", "fullgraph", "export"])
@pytest.mark.parametrize("call", OTHER_CALLS)
def test_other_calls_never_miscompile(ranks, call, form):
    ranks.check(right_or_refused, call, form)


def imports_dynamo(_rank):
    dist.all_reduce(functional.all_reduce(torch.ones(1)))
    return "torch._dynamo" in sys.modules


def test_eager_use_does_not_import_dynamo():
    assert processes.run(imports_dynamo, 1) == [False]
