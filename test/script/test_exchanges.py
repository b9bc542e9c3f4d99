"""functional.send_recv and functional.exchange, and the warning that points to the first."""

import random

import pytest
import torch
from torch.testing import assert_close

import dist_c10d as dist
from dist_c10d import functional
from support import processes
from support.errors import raises
from support.models import reloaded

SIZE = 3


class Shift(torch.nn.Module):
    def __init__(self, dst, src):
        super().__init__()
        self.dst, self.src = dst, src

    def forward(self, x, _counts):
        return functional.send_recv(x.square(), self.dst, self.src).sin()


class Exchange(torch.nn.Module):
    def forward(self, x, counts):
        rows, received = functional.exchange(x.square(), counts)
        return rows.sin() * received.sum()


FORMS = {
    "eager": lambda module, *_: module,
    "script": lambda module, *_: reloaded(dist.jit.script(module)),
    "trace": lambda module, *inputs: reloaded(dist.jit.trace(module, inputs, check_trace=False)),
}


def derivatives(outputs, inputs):
    """The values, and the first and second derivatives of a sum of all."""
    first = torch.autograd.grad(
        sum(y.pow(3).sum() for y in outputs), inputs, create_graph=True, materialize_grads=True
    )
    second = torch.autograd.grad(
        sum(g.square().sum() for g in first), inputs, materialize_grads=True
    )
    return list(zip(outputs, first, second, strict=True))


def assert_like_one_process(modules, form, xs, counts, unsplit, backend):
    models = [dist.jit.script(m) for m in modules] if form == "script" else modules

    def on_rank(rank):
        x = xs[rank].detach().requires_grad_()
        model = FORMS[form](models[rank], x, counts[rank])
        return derivatives([model(x, counts[rank])], [x])[0]

    assert_close(dist.run_local(on_rank, SIZE, backend), derivatives(unsplit, xs))


def inputs(rows):
    torch.manual_seed(0)
    return [torch.randn(count, 2, dtype=torch.float64, requires_grad=True) for count in rows]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sources", [[2, 0, 1], [None, 0, 1], [1, 0, 2]], ids=str)
def test_send_recv_and_two_derivatives(form, sources, backend):
    xs = inputs([3] * SIZE)
    targets = [sources.index(rank) if rank in sources else None for rank in range(SIZE)]
    unsplit = [xs[0] * 0 if src is None else xs[src].square().sin() for src in sources]
    modules = [Shift(dst, src) for dst, src in zip(targets, sources, strict=True)]
    assert_like_one_process(modules, form, xs, [torch.ones(1)] * SIZE, unsplit, backend)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("seed", range(3))
def test_exchange_and_two_derivatives(form, seed, backend):
    rng = random.Random(seed)
    sent = [
        [rng.choice([0, 0, 1, 3]) * (rank != seed) for _ in range(SIZE)] for rank in range(SIZE)
    ]
    xs = inputs(map(sum, sent))
    parts = [x.square().split(counts) for x, counts in zip(xs, sent, strict=True)]
    received = [torch.cat(column) for column in zip(*parts, strict=True)]
    unsplit = [rows.sin() * len(rows) for rows in received]
    counts = [torch.tensor(row) for row in sent]
    assert_like_one_process([Exchange()] * SIZE, form, xs, counts, unsplit, backend)


def transform(rank):
    def swapped(x):
        rows, _ = functional.exchange(x, torch.tensor([rank, 1 - rank]))
        return rows + 2 * functional.send_recv(x, group_dst=1 - rank, group_src=1 - rank)

    x = torch.tensor([1.0 + rank])
    _, tangent = torch.func.jvp(swapped, (x,), (10 * x,))
    gradient = torch.func.grad(lambda x: (swapped(x) * (1 + rank)).sum())(x)
    batch = torch.vmap(swapped)(torch.stack([x, -x]))
    assert (tangent.item(), gradient.item()) == (30 * (2 - rank), 3 * (2 - rank))
    assert batch.tolist() == [[3 * (2 - rank)], [-3 * (2 - rank)]]


def test_both_pass_through_the_transforms():
    processes.run(transform, 2)


@pytest.mark.parametrize(
    ("x", "counts", "words"),
    [
        (torch.ones(2), torch.tensor([1, 2]), "add up to 2"),
        (torch.ones(2), torch.tensor([3, -1]), "negative"),
        (torch.ones(2), torch.tensor([1.0, 1.0]), "int64"),
        (torch.ones(2), torch.tensor([2]), "2 int64 numbers"),
        (torch.ones(2), torch.ones(2, dtype=torch.int64, device="meta"), "meta"),
        (torch.ones(()), torch.tensor([0, 0]), "no rows"),
    ],
)
def test_bad_counts_are_refused_in_the_calls_place(x, counts, words):
    def refuse(rank):
        with raises("InvalidArgument", words):
            functional.exchange(x, counts)
        assert functional.exchange(torch.ones(2), torch.tensor([1, 1]))[0].tolist() == [1, 1]
        if rank == 0:
            with raises("InvalidArgument", words):
                functional.exchange(x, counts)
        with raises("Mismatch", words):
            functional.exchange(torch.ones(2), torch.tensor([1, 1]))

    dist.run_local(refuse, 2)


def test_rows_of_different_shapes_are_a_mismatch():
    def exchange(rank):
        with raises("Mismatch"):
            functional.exchange(torch.ones([(2, 2, 3), (2, 3, 2)][rank]), torch.tensor([1, 1]))

    dist.run_local(exchange, 2)


def test_counts_are_not_paired_with_an_all_to_all_of_as_many_integers():
    def exchange(rank):
        ones = torch.tensor([1, 1])
        with raises("Mismatch", "called exchange", "for its counts"):
            functional.exchange(ones, ones) if rank else dist.all_to_all_single(ones + 0, ones)

    dist.run_local(exchange, 2)


def test_a_pair_may_mix_small_and_large_parcels_in_any_order():
    # On shared memory, the size of each decides where it goes, and where the next ones do.
    sizes = [0, 1, 32, 33, 127, 128, 129, 4096, 8192, 200_000]
    rounds = torch.tensor(random.Random(0).choices(sizes, k=600)).view(-1, 2).tolist()

    def sent(rank, number):
        return (torch.arange(rounds[number][rank]) * (rank + 3) + number).byte()

    def exchange(rank):
        for number, lengths in enumerate(rounds):
            counts = torch.tensor([rank, 1 - rank]) * lengths[rank]
            rows, _ = functional.exchange(sent(rank, number), counts)
            assert rows.equal(sent(1 - rank, number))

    dist.run_local(exchange, 2, "shm")
