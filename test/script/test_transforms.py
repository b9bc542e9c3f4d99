"""Forward mode, torch.func and vmap through each functional call, on real processes.

The expected values come from the same transform of the unsharded computation.
"""

from functools import partial

import pytest
import torch
from test_gradients import ADJOINT_CALLS, RANKS, SIZE, Call, assert_close, loss_of, random
from torch.autograd import forward_ad
from torch.func import grad, jvp, vjp, vmap

import dist_c10d as dist
from dist_c10d import functional
from support import processes
from support.errors import raises

BATCH = 4
WIDTHS = [2, 1, 3]

CALLS = ADJOINT_CALLS | {
    "copy_to_group": Call(functional.copy_to_group, list),
    "reduce_from_group": ADJOINT_CALLS["all_reduce"]._replace(
        function=functional.reduce_from_group
    ),
    "gather_from_group": ADJOINT_CALLS["all_gather uneven"]._replace(
        function=functional.gather_from_group
    ),
}


def inputs_of(call, seed, batch=()):
    return tuple(random(10 * seed + r, (*batch, *call.shape(r))) for r in RANKS)


def tangent_of(function, x, tangent):
    with forward_ad.dual_level():
        return tuple(forward_ad.unpack_dual(function(forward_ad.make_dual(x, tangent))))


def forward_mode(rank, function, call):
    xs, ts = inputs_of(call, 0), inputs_of(call, 1)
    expected = call.unsharded(xs)[rank], call.unsharded(ts)[rank]
    assert_close(tangent_of(function, xs[rank], ts[rank]), expected)
    assert_close(jvp(function, (xs[rank],), (ts[rank],)), expected)


def forward_mode_twice(rank, function, call):
    def second(f, x, t, u):
        return jvp(lambda x: jvp(f, (x,), (t,))[1], (x,), (u,))[1]

    def whole(x):
        return call.unsharded([part.sin() for part in unflatten(x)])[rank].cos()

    def unflatten(x):
        shapes = [torch.Size(call.shape(r)) for r in RANKS]
        return [
            p.view(s) for p, s in zip(x.split([s.numel() for s in shapes]), shapes, strict=True)
        ]

    given = [inputs_of(call, seed) for seed in range(3)]
    assert_close(
        second(lambda x: function(x.sin()).cos(), *(parts[rank] for parts in given)),
        second(whole, *(torch.cat([part.flatten() for part in parts]) for parts in given)),
    )


def batches(rank, function, call):
    xs = inputs_of(call, 0, (2, BATCH))
    expected = vmap(vmap(lambda *xs: call.unsharded(xs)[rank]))(*xs)
    assert_close(vmap(vmap(function))(xs[rank]), expected)
    assert_close(vmap(function, in_dims=-1)(xs[rank][0].movedim(0, -1)), expected[0])
    # The inner vmap does not batch the call's input.
    scales = random(5, 3)
    scaled = vmap(lambda x: vmap(lambda scale: function(x) * scale)(scales))(xs[rank][0])
    assert_close(scaled, torch.stack([expected[0] * scale for scale in scales], 1))


def job_loss(call, *xs):
    return sum(loss_of(y, r) for r, y in enumerate(call.unsharded(xs)))


def reverse_mode(rank, function, call):
    """The gradient, a Hessian-vector product in each of three ways, and a batch of gradients."""
    xs, ts, batch = inputs_of(call, 0), inputs_of(call, 1), inputs_of(call, 2, (BATCH,))
    x, t = xs[rank], ts[rank]
    weights = random(rank, call.unsharded(xs)[rank].shape)

    def loss(x):
        return (function(x).sin() * weights).sum()

    gradient, product = jvp(grad(partial(job_loss, call), rank), xs, ts)
    assert_close(jvp(grad(loss), (x,), (t,)), (gradient, product))
    assert_close(grad(lambda x: (grad(loss)(x) * t).sum())(x), product)
    assert_close(grad(lambda x: jvp(loss, (x,), (t,))[1])(x), product)
    expected = [grad(partial(job_loss, call), rank)(*xs) for xs in zip(*batch, strict=True)]
    assert_close(vmap(grad(loss))(batch[rank]), torch.stack(expected))


def batches_of_cotangents(rank, function, call):
    xs = inputs_of(call, 0)
    outputs, pull_back = vjp(lambda *xs: tuple(call.unsharded(xs)), *xs)
    cotangents = tuple(random(r, (BATCH, *y.shape)) for r, y in enumerate(outputs))
    expected = vmap(pull_back)(cotangents)[rank]
    assert_close(vmap(vjp(function, xs[rank])[1])(cotangents[rank]), (expected,))
    x = xs[rank].requires_grad_()
    actual = torch.autograd.grad(function(x), x, cotangents[rank], is_grads_batched=True)
    assert_close(actual, (expected,))


CHECKS = {
    forward_mode: CALLS,
    forward_mode_twice: CALLS,
    batches: CALLS,
    reverse_mode: ADJOINT_CALLS,
    batches_of_cotangents: ADJOINT_CALLS,
}


def check_every_call(rank):
    for check, calls in CHECKS.items():
        for name, call in calls.items():
            for function in (call.function, dist.jit.script(call.function)):
                try:
                    check(rank, partial(function, **call.arguments(rank)), call)
                except Exception as error:
                    raise AssertionError(f"{check.__name__} of {name}") from error


def test_every_call_under_every_transform():
    processes.run(check_every_call, SIZE)


def tensor_parallel_hessian(rank):
    def sharded(x, up, down):
        hidden = functional.gather_from_group(functional.copy_to_group(x) @ up, -1, None, WIDTHS)
        mine = functional.copy_to_group(hidden.tanh()).split(WIDTHS, -1)[rank]
        return functional.reduce_from_group(mine @ down).sin().sum()

    x, up, down = random(0, 4), random(1, (4, 6)), random(2, (6, 3))
    expected = torch.func.hessian(lambda x: ((x @ up).tanh() @ down).sin().sum())(x)
    loss = partial(sharded, up=up.split(WIDTHS, 1)[rank], down=down.split(WIDTHS)[rank])
    assert_close(torch.func.hessian(loss)(x), expected)
    assert_close(torch.autograd.functional.hessian(loss, x), expected)


def test_tensor_parallel_calls_give_the_hessian_of_one_shared_loss():
    processes.run(tensor_parallel_hessian, SIZE)


def tangent_through_a_gather(_rank):
    one = torch.ones(1)
    return tangent_of(lambda x: 2 * x + functional.all_gather(x)[:1], one, one)[1].item()


def test_a_tangent_is_not_dropped():
    assert processes.run(tangent_through_a_gather, 2) == [3, 3]


def refusals(_rank):
    x = torch.ones(2, 2)
    for op in ("max", "min", "product"):
        for function in (
            partial(functional.all_reduce, op=op),
            partial(functional.reduce_scatter, op=op),
        ):
            with raises("InvalidArgument", op):
                tangent_of(function, x, x)
            with raises("InvalidArgument", op):
                jvp(function, (x,), (x,))
            with raises("InvalidArgument", op):
                grad(lambda x, f=function: f(x).sum())(x)
            assert vmap(function)(x).eq(1).all()
    with raises("InvalidArgument", "has no dimension -2"):
        vmap(partial(functional.all_gather, dim=-2))(x)
    with raises("InvalidArgument", "tangent", "functional"):
        tangent_of(dist.all_reduce, x, x)
    assert functional.all_reduce(x).eq(2).all()


def test_what_has_no_derivative_raises_and_leaves_the_group_usable():
    processes.run(refusals, 2)


def with_tangent(x, op="sum"):
    return jvp(partial(functional.all_reduce, op=op), (x,), (x,))


def at_inner_level(x):
    return jvp(lambda _: with_tangent(x)[0], (x,), (x,))


def at_outer_level(x):
    return jvp(lambda y: jvp(lambda z: z * functional.all_reduce(y), (x,), (x,))[0], (x,), (x,))


def batch_of(count):
    return lambda x: vmap(functional.all_reduce)(x.expand(count, -1))


DISAGREEMENTS = {
    "tangent and none": (with_tangent, functional.all_reduce, "a tangent"),
    "tangent and a batch of two": (with_tangent, batch_of(2), "a vmap"),
    "tangents of different levels": (at_inner_level, at_outer_level, "a tangent at level 2"),
    "batch sizes": (batch_of(2), batch_of(3), "[3, 5]"),
    "batch and none": (batch_of(1), lambda x: functional.all_reduce(x[None]), "a vmap"),
}


def disagree(rank, case):
    *calls, words = DISAGREEMENTS[case]
    with raises("Mismatch", words):
        calls[rank](torch.ones(5))


@pytest.mark.parametrize("case", DISAGREEMENTS)
def test_members_that_disagree_get_a_mismatch(case, backend):
    processes.run(disagree, 2, backend, case)


def only_one_refuses(rank):
    x = torch.ones(1)
    if rank == 0:
        with raises("InvalidArgument", "max"):
            with_tangent(x, "max")
    with raises("Mismatch"):
        functional.all_reduce(x, "max")


def test_a_refused_tangent_keeps_the_calls_place():
    processes.run(only_one_refuses, 2)
