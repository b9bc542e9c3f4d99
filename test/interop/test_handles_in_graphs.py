"""Handles, in-place calls and messages under torch.compile and torch.export."""

import copy
import pickle

import pytest
import torch
import warm_ranks
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import dist_c10d as dist
from dist_c10d import functional
from support.errors import raises
from support.models import recorded_calls, reloaded_program

pytestmark = pytest.mark.deadline(600)

ranks = warm_ranks.fixture(2, warm_ranks.initialise)


class Holding(torch.nn.Module):
    def __init__(self, fn, group):
        super().__init__()
        self.fn = fn
        self.group = group

    def forward(self, *inputs):
        return self.fn(self.group, *inputs)


FORMS = {
    "export": lambda module, *xs: reloaded_program(torch.export.export(module, xs)),
    "strict export": lambda module, *xs: torch.export.export(module, xs, strict=True).module(),
    "compile": lambda module, *_: torch.compile(module, fullgraph=True, backend="aot_eager"),
}


# Both become the same ops, so no form needs both.
each_form_with_a_name_or_a_handle = pytest.mark.parametrize(
    ("form", "group"), [("export", None), ("strict export", "handle"), ("compile", None)]
)


def every_in_place_call(group, x):
    """Rank r has `x = [r + 1, 10 * (r + 1)]`. Returns all that was written."""
    rank, written = dist.get_rank(group), []

    def new(*shape, value=None):
        written.append(x.new_zeros(shape) if value is None else value.clone())
        return written[-1]

    halves = list(x.chunk(2))
    dist.barrier(group)
    dist.monitored_barrier(group, 30_000)
    dist.broadcast(new(value=x), group=group, group_src=1)
    dist.all_reduce(new(value=x), "product", group, timeout_ms=30_000)
    dist.reduce(new(value=x), 1, group=group)
    dist.all_gather([new(2), new(2)], x, group)
    dist.all_gather_single(new(4), x, group)
    dist.gather(x, [new(2), new(2)] if rank == 0 else None, group=group)
    dist.scatter(new(1), halves if rank == 1 else None, 1, group)
    dist.reduce_scatter(new(1), halves, "max", group)
    dist.reduce_scatter_tensor(new(1), x, group=group)
    dist.all_to_all([new(1), new(1)], halves, group)
    dist.all_to_all_single(new(4 * rank), x, [2 * rank] * 2, [0, 2], group)
    dist.all_reduce_coalesced([new(value=x), new(value=x[:1])], group=group)
    dist.all_gather_coalesced([[new(2), new(1)], [new(2), new(1)]], [x, x[1:]], group)
    dist.all_gather_into_tensor_coalesced([new(2), new(2)], halves, group)
    dist.reduce_scatter_tensor_coalesced([new(1), new(1)], [x, 2 * x], group=group)
    dist.broadcast_multigpu([new(value=half) for half in halves], 0, group, src_tensor=1)
    dist.all_reduce_multigpu([new(value=half) for half in halves], group=group)
    dist.reduce_multigpu([new(value=half) for half in halves], 0, group=group, dst_tensor=1)
    dist.all_gather_multigpu([[new(1) for _ in range(4)] for _ in halves], halves, group)
    dist.reduce_scatter_multigpu([new(1), new(1)], [halves * 2, halves[::-1] * 2], group=group)
    dist.send_recv(x, 1 - rank, new(2), 1 - rank, group, tag=3)
    if rank == 1:
        dist.send(x, 0, group, tag=5)
        dist.send(2 * x, group=group, group_dst=0)
        return written
    senders = dist.recv(new(2), 1, group, tag=5) + 10 * dist.recv(new(2), group=group)
    return [*written, x * senders]


def in_place_calls(rank, form, group):
    torch.compiler.reset()
    x = torch.tensor([1.0, 10.0]) * (rank + 1)
    module = Holding(every_in_place_call, group and dist.ProcessGroup("world", rank, 2))
    eager = module(x)
    assert [value.tolist() for value in eager[:2]] == [[2, 20], [2, 200]]
    assert_close(FORMS[form](module, x)(x), eager, rtol=0, atol=0)


@each_form_with_a_name_or_a_handle
def test_in_place_calls_do_what_they_do_eagerly(ranks, form, group):
    ranks.check(in_place_calls, form, group)


def write_an_input(rank, form):
    torch.compiler.reset()
    module = Holding(lambda group, x: dist.all_reduce(x[:, 0], group=group) or x + 1, None)
    model = FORMS[form](module, torch.zeros(2, 2))
    x = torch.arange(4.0).view(2, 2) + 10 * rank
    assert_close(model(x), x + 1)
    assert x.tolist() == [[10, 1 + 10 * rank], [14, 3 + 10 * rank]]
    parameter = torch.nn.Parameter(torch.ones(2, 2))
    with torch.no_grad():
        model(parameter)
    assert parameter.tolist() == [[2, 1], [2, 1]]
    with raises("InvalidArgument", "wrong derivative"):
        model(torch.zeros(2, 2, requires_grad=True) * 1)


@pytest.mark.parametrize("form", FORMS)
def test_an_input_is_written_unless_that_would_spoil_its_gradient(ranks, form):
    ranks.check(write_an_input, form)


def refuse_on_one_rank(rank):
    dist.new_group(name="refused")
    op = "band" if rank == 0 else "sum"
    module = Holding(lambda group, x: dist.all_reduce(x, op, group) or x, "refused")
    model = FORMS["export"](module, torch.ones(1))
    if rank == 0:
        with raises("InvalidArgument", "band"):
            model(torch.ones(1))
    with raises("Mismatch", "band"):
        model(torch.ones(1)) if rank == 1 else dist.barrier("refused")


def test_a_refused_call_keeps_its_place(ranks):
    ranks.check(refuse_on_one_rank)


def exchanged(group, x, counts):
    rows, received = functional.exchange(x, counts, group)
    return functional.exchange(rows.square(), received, group)[0], received


def with_run_time_splits(group, x, counts):
    received = functional.all_to_all_single(counts, group=group)
    there = received.tolist(), counts.tolist()
    rows = functional.all_to_all_single(x, *there, group)
    return functional.all_to_all_single(rows.square(), *there[::-1], group), received


def sizes_known_at_run_time(rank, fn, form, group):
    torch.compiler.reset()
    x = (torch.arange(6.0).view(3, 2) + 10 * rank).requires_grad_()
    module = Holding(fn, group and dist.ProcessGroup("world"))
    model = FORMS[form](module, x, torch.tensor([1, 2]))
    for sent in ([[1, 2], [2, 1]], [[0, 3], [0, 3]], [[3, 0], [0, 3]]):
        squares, received = model(x, torch.tensor(sent[rank]))
        assert received.tolist() == [sent[0][rank], sent[1][rank]]
        assert_close(squares, x.square())
        assert_close(torch.autograd.grad(squares.sum(), x)[0], 2 * x)


@each_form_with_a_name_or_a_handle
@pytest.mark.parametrize("fn", [exchanged, with_run_time_splits])
def test_sizes_may_be_known_only_at_run_time(ranks, fn, form, group):
    ranks.check(sizes_known_at_run_time, fn, form, group)


def test_a_lone_member_may_exchange_fewer_than_two_rows():
    def rows_received(_rank):
        module = Holding(exchanged, dist.ProcessGroup("world"))
        example = torch.ones(5, 2), torch.tensor([5])
        any_rows = torch.export.ShapesCollection()
        any_rows[example[0]] = {0: torch.export.Dim.AUTO}
        model = torch.export.export(module, example, dynamic_shapes=any_rows).module()
        return [len(model(torch.ones(rows, 2), torch.tensor([rows]))[0]) for rows in (0, 1, 3)]

    assert dist.run_local(rows_received, 1) == [[0, 1, 3]]


def pipeline(rank, form):
    torch.compiler.reset()
    ends = (1, None) if rank == 0 else (None, 0)
    module = Holding(lambda group, x: 3 * functional.send_recv(x.square(), *ends, group), None)
    x = torch.tensor([2.0 + rank], requires_grad=True)
    y = FORMS[form](module, x)(x)
    y.sum().backward()
    assert (y.item(), x.grad.item()) == [(0, 12), (12, 0)][rank]


@pytest.mark.parametrize("form", FORMS)
def test_a_gradient_comes_back_through_a_pipeline(ranks, form):
    ranks.check(pipeline, form)


def compile_once_for_each_handle(rank):
    torch.compiler.reset()
    dist.new_group([rank], name="alone")
    total = torch.compile(
        lambda group, x: functional.all_reduce(x, group=group) / group.size(),
        fullgraph=True,
        backend="aot_eager",
    )
    world = dist.ProcessGroup("world", rank, 2)
    x = torch.tensor([1.0 + rank])
    assert total(world, x).item() == 1.5
    with torch._dynamo.config.patch(error_on_recompile=True):
        for same in (copy.copy(world), copy.deepcopy(world), pickle.loads(pickle.dumps(world))):
            assert total(same, x).item() == 1.5
    assert total(dist.ProcessGroup("alone"), x).item() == 1 + rank
    with raises("WrongShard"):
        total(dist.ProcessGroup("world", 1 - rank, 2), x)


def test_compiled_code_depends_on_what_a_handle_says(ranks):
    ranks.check(compile_once_for_each_handle)


def checkpointed(rank, budgets, backend):
    torch.compiler.reset()
    group = dist.ProcessGroup("world", rank, 2)
    torch.manual_seed(0)
    whole = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 8))
    first, second = (whole[0].weight.chunk(2)[rank], whole[2].weight.chunk(2, 1)[rank])

    def block(x):
        scale = torch.ones(1)
        dist.all_reduce(scale, "max", group)
        hidden = functional.copy_to_group(x, group) @ first.T + whole[0].bias.chunk(2)[rank]
        dist.barrier("world")
        return (
            functional.reduce_from_group(hidden.tanh() @ second.T * scale, "world") + whole[2].bias
        ).sin()

    def twice(x):
        return checkpoint(block, checkpoint(block, x, use_reentrant=False), use_reentrant=False)

    x = torch.randn(32, 8, requires_grad=True)
    with (
        torch._functorch.config.patch(activation_memory_budget=budgets[rank]),
        recorded_calls() as calls,
    ):
        gradient = torch.autograd.grad(
            torch.compile(twice, fullgraph=True, backend=backend)(x).sum(), x
        )
    assert_close(gradient, torch.autograd.grad(whole(whole(x).sin()).sin().sum(), x))
    forward = ["all_reduce", "barrier", "reduce_from_group"]
    assert [name for name, _ in calls] == forward * 2 + ["reduce_from_group"] * 2


@pytest.mark.parametrize(
    ("budgets", "backend"), [((1, 1), "aot_eager"), ((0, 0.4), "aot_eager"), ((1, 0), "inductor")]
)
def test_calls_keep_their_order_in_a_checkpoint(ranks, budgets, backend):
    ranks.check(checkpointed, budgets, backend)


def in_a_construct(_rank, construct, folder):
    torch.compiler.reset()

    def summed(x):
        return functional.all_reduce(x)

    region = torch.compiler.nested_compile_region(summed)
    module = Holding(
        {
            "torch.cond": lambda _, x: torch.cond(x.sum() > 0, summed, torch.sin, (x,)),
            "torch.while_loop": lambda _, x: torch.while_loop(
                lambda i, x: i < 1, lambda i, x: (i + 1, summed(x)), (torch.tensor(0), x)
            )[1],
            "nested_compile_region": lambda _, x: region(region(x)) / 2,
        }[construct],
        None,
    )
    x = torch.ones(1)
    assert module(x).item() == FORMS["export"](module, x)(x).item() == 2
    with raises("Unavailable", construct):
        torch.compile(module, fullgraph=True)(x)
    with raises("Unavailable", construct):
        dist.package(torch.export.export(module, (x,), strict=True), None, folder / "never.pt2")


@pytest.mark.parametrize("construct", ["torch.cond", "torch.while_loop", "nested_compile_region"])
def test_a_call_that_torch_cannot_compile_is_refused(ranks, construct, tmp_path):
    ranks.check(in_a_construct, construct, tmp_path)


def export_for_absent_groups(_rank):
    x = torch.ones(6)
    handle = dist.ProcessGroup("absent", rank=1, size=3)
    for strict in (False, True):
        for group, fn, shape in [
            (handle, lambda g, x: functional.all_gather(x, 0, g), [18]),
            (handle, lambda g, x: functional.reduce_scatter(x, "sum", 0, g, [1, 5, 0]), [5]),
            (handle, lambda g, x: x.chunk(g.size())[g.rank()], [2]),
            (dist.ProcessGroup("absent"), lambda g, x: functional.all_reduce(x, group=g), [6]),
            ("absent", lambda g, x: functional.all_reduce(x, group=g), [6]),
            ("absent", lambda g, x: functional.broadcast(x, 2, g), [6]),
        ]:
            program = torch.export.export(Holding(fn, group), (x,), strict=strict)
            assert list(program.graph.output_node().args[0][0].meta["val"].shape) == shape
            assert not program.constants
    for group in ("absent", dist.ProcessGroup("absent")):
        with raises("GroupNotFound", "absent"):
            torch.export.export(Holding(lambda g, x: functional.all_gather(x, 0, g), group), (x,))


def test_a_live_group_is_needed_only_for_a_shape_that_nothing_else_gives(ranks):
    ranks.check(export_for_absent_groups)


def outside_the_group(rank, form):
    torch.compiler.reset()
    group = dist.new_group([0])
    module = Holding(lambda g, x: dist.all_reduce(x, group=g) or x + dist.get_rank(g), group)
    assert FORMS[form](module, torch.ones(1))(torch.ones(1)).item() == 1 - rank


@pytest.mark.parametrize("form", FORMS)
def test_an_inert_handle_does_nothing(ranks, form):
    ranks.check(outside_the_group, form)
