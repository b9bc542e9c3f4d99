"""In-place calls have no gradients, and do not let autograd compute a wrong one."""

import pytest
import torch

import dist_c10d as dist
from support.errors import raises

from .registry import check


def _writers(member):
    """Calls that overwrite their argument, a tensor with one element per member."""
    group, size = member.group, member.size
    ones = member.full((size,), 1)
    after, before = member.ranks[member.next], member.ranks[member.previous]
    return [
        lambda x: dist.all_reduce(x, group=group),
        lambda x: dist.all_reduce(x, group=group, async_op=True).wait(),
        lambda x: dist.all_reduce_coalesced([ones.clone(), x], group=group),
        lambda x: dist.all_gather_into_tensor(x, ones[:1], group),
        lambda x: dist.reduce_scatter(x, [ones] * size, group=group),
        lambda x: dist.all_to_all_single(x, ones, group=group),
        lambda x: dist.send_recv(ones, after, x, before, group),
    ]


@check()
def overwriting_a_saved_tensor_fails_backward(member):
    for write in _writers(member):
        weight = member.full((member.size,), 2, requires_grad=True)
        saved = member.full((member.size,), 3)
        loss = (weight * saved).sum()
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


@check()
def a_non_leaf_that_requires_grad_is_refused(member):
    for write in _writers(member):
        activation = member.full((member.size,), 2, requires_grad=True) * 3
        with raises("InvalidArgument", "detach", "functional"):
            write(activation)
        assert activation.eq(6).all()
        write(activation.detach())
        with torch.no_grad():
            write(activation)


@check()
def parameters_are_written_and_stay_leaves(member):
    for write in _writers(member):
        parameter = torch.nn.Parameter(member.full((member.size,), 5))
        plain = member.full((member.size,), 5)
        write(parameter)
        write(plain)
        assert torch.equal(parameter, plain)
        assert parameter.is_leaf and parameter.requires_grad


@check()
def inputs_that_require_grad_are_only_read(member):
    weight = member.full((2,), member.rank, requires_grad=True)
    activation = weight + 1
    loss = (activation * activation).sum()
    gathered = member.full((member.size, 2), 0)
    dist.all_gather_into_tensor(gathered, activation, member.group)
    assert gathered.tolist() == [[r + 1] * 2 for r in range(member.size)]
    with raises("InvalidArgument", "all_gather_into_tensor", "functional", "detach"):
        gathered.sum().backward(retain_graph=True)

    is_root = member.rank == 0
    dist.broadcast(activation if is_root else member.full((2,), 0), group=member.group, group_src=0)
    loss.backward()
    assert weight.grad.tolist() == [2 * (member.rank + 1)] * 2


@check()
def inference_tensors_are_written(member):
    for write in _writers(member):
        plain = member.full((member.size,), 5)
        write(plain)
        with torch.inference_mode():
            x = member.full((2 * member.size,), 5)[::2]
            write(x)
        assert torch.equal(x, plain)
