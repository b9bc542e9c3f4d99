"""Backward raises where an in-place call has cut a gradient, and nowhere else."""

import warnings

import pytest
import torch
from torch import Tensor

import dist_c10d as dist
from support import processes
from support.errors import raises
from support.models import reloaded_program


def gather_to_list(y: Tensor, peer: int) -> Tensor:
    parts = [torch.zeros(1), torch.zeros(1)]
    dist.all_gather(parts, y)
    return torch.cat(parts)


def gather_to_tensor(y: Tensor, peer: int) -> Tensor:
    whole = torch.zeros(2)
    dist.all_gather_into_tensor(whole, y)
    return whole


def gather_to_slices(y: Tensor, peer: int) -> Tensor:
    whole = torch.zeros(4)
    dist.all_gather([whole[1:2], whole[3:]], y)
    return whole


def swap(y: Tensor, peer: int) -> Tensor:
    inbox = torch.zeros(1)
    dist.send_recv(y, peer, inbox, peer)
    return inbox


def all_to_all(y: Tensor, peer: int) -> Tensor:
    parts = [torch.zeros(1), torch.zeros(1)]
    dist.all_to_all(parts, [y, y])
    return parts[peer]


def reduce_scatter(y: Tensor, peer: int) -> Tensor:
    own = torch.zeros(1)
    dist.reduce_scatter(own, [y, y])
    return own


def send_then_receive(y: Tensor, peer: int) -> Tensor:
    inbox = torch.zeros(1)
    dist.send(y, peer)
    dist.recv(inbox, peer)
    return inbox


def broadcast_each(y: Tensor, peer: int) -> Tensor:
    inbox = torch.zeros(1)
    for root in range(2):
        dist.broadcast(inbox if root == peer else y, root)
    return inbox


def scatter_each(y: Tensor, peer: int) -> Tensor:
    inbox = torch.zeros(1)
    for root in range(2):
        if root == peer:
            dist.scatter(inbox, None, root)
        else:
            dist.scatter(torch.zeros(1), [y, y], root)
    return inbox


def gather_to_rows(y, peer):
    rows = list(torch.zeros(2, 1))
    dist.all_gather(rows, y, async_op=True).wait()
    return torch.cat(rows)


def in_a_batch(y, peer):
    inbox = torch.zeros(1)
    ops = [dist.P2POp(dist.irecv, inbox, peer), dist.P2POp(dist.isend, y, peer)]
    dist.wait_all(dist.batch_isend_irecv(ops))
    return inbox


def without_blocking(y, peer):
    inbox = torch.zeros(1)
    dist.wait_all([dist.irecv(inbox, peer), dist.isend(y, peer)])
    return inbox


def share_each(y, peer):
    return [dist.share(None if root == peer else y, root) for root in range(2)][peer]


EXCHANGES = [gather_to_list, gather_to_tensor, gather_to_slices, swap, all_to_all, reduce_scatter]
ONE_WAY = [send_then_receive, broadcast_each, scatter_each]
EAGER_ONLY = [gather_to_rows, in_a_batch, without_blocking, share_each]


class Loss(torch.nn.Module):
    def __init__(self, call, peer, detaches):
        super().__init__()
        self.call, self.peer, self.detaches = call, peer, detaches

    def forward(self, x):
        y = x.detach() if self.detaches else x * 1
        return (x * self.call(y, self.peer).sum()).sum()


DOORS = {
    "eager": lambda loss, _: loss,
    "script": lambda loss, _: dist.jit.script(loss),
    "trace": lambda loss, x: dist.jit.trace(loss, x, check_trace=False),
    "export": lambda loss, x: reloaded_program(torch.export.export(loss, (x.detach(),))),
    "compile": lambda loss, _: torch.compile(loss, backend="aot_eager"),
}


def backward_through(rank, door, calls):
    x = torch.tensor([rank + 1.0], requires_grad=True)
    for call in calls:
        for detaches in (False, True):
            if door == "compile":
                torch.compiler.reset()
            loss = DOORS[door](Loss(call, 1 - rank, detaches), x)
            for _ in range(3):  # TorchScript optimises the third run.
                if detaches:
                    received = call(x.detach(), 1 - rank).sum()
                    assert torch.autograd.grad(loss(x), x)[0] == received, call
                else:
                    with raises("InvalidArgument", "functional", "detach"):
                        loss(x).backward()
                    with raises("InvalidArgument", "functional", "detach"):
                        torch.autograd.grad(loss(x), x)


@pytest.mark.parametrize("door", DOORS)
def test_backward_raises_unless_the_input_was_detached(door):
    one_way = {"export": [send_then_receive], "compile": [send_then_receive]}.get(door, ONE_WAY)
    calls = EXCHANGES + one_way + EAGER_ONLY * (door == "eager")
    processes.run(backward_through, 2, None, door, calls)


def silently(program, backend=None):
    def on_rank(rank):
        return program(rank, torch.tensor([rank + 1.0], requires_grad=True))

    with warnings.catch_warnings():
        warnings.simplefilter("error")
        return dist.run_local(on_rank, 2, backend)


def test_metrics_are_summed_and_gathered():
    def program(rank, x):
        loss = (x * x).sum()
        summed, metrics = loss.detach().clone(), [torch.zeros(()), torch.zeros(())]
        dist.all_reduce(summed)
        dist.all_gather(metrics, loss)  # The buffers are used again below.
        dist.all_gather(metrics, (loss > 2).float())
        loss.backward()
        return summed.item(), [metric.numpy().item() for metric in metrics], x.grad.item()

    assert silently(program) == [(5, [0, 1], 2), (5, [0, 1], 4)]


def test_parameters_are_broadcast():
    def program(rank, x):
        copy = torch.zeros(1)
        dist.broadcast(copy if rank else x, 0)
        dist.broadcast(x, 0)
        (x * (copy + 3)).sum().backward()
        return x.is_leaf, x.grad.item()

    assert silently(program) == [(True, 3), (True, 4)]


@pytest.mark.parametrize("is_view", [False, True])
@pytest.mark.parametrize("blocks", [False, True])
def test_a_pipeline_sends_its_gradients_back_by_hand(backend, blocks, is_view):
    def program(rank, x):
        buffers = torch.zeros(2, 1)
        for step in range(2):
            if rank == 0:
                y, gradient = x * 3, torch.zeros(1)
                dist.send(y, 1)
                dist.recv(gradient, 1)
                y.backward(gradient)
            else:
                b = buffers[step] if is_view else torch.zeros(1)
                dist.recv(b, 0) if blocks else dist.irecv(b, 0).wait()
                b.requires_grad_()
                (b * x).sum().backward()
                dist.send(b.grad, 0)
        return x.grad.item()

    assert silently(program, backend) == [12, 6]


def test_a_ring_sends_its_gradients_back_by_hand():
    def program(rank, x):
        y = x * x
        b = swap(y, 1 - rank).requires_grad_()
        (b * (rank + 5)).sum().backward()
        y.backward(swap(b.grad, 1 - rank))
        return x.grad.item()

    assert silently(program) == [2 * 1 * 6, 2 * 2 * 5]


@pytest.mark.parametrize("into", ["list", "rows", "tensor"])
def test_a_member_puts_its_own_features_back_as_clip_does(into):
    def program(rank, x):
        y = x * 1
        if into == "tensor":
            parts = gather_to_tensor(y, 1 - rank)[:, None]
        else:
            parts = [torch.zeros(1), torch.zeros(1)] if into == "list" else list(torch.zeros(2, 1))
            dist.all_gather(parts, y)
        parts[rank] = y
        (parts[0] * parts[1]).sum().backward()
        return x.grad.item()

    assert silently(program) == [2, 1]


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        return gather_to_list(y, 0)

    @staticmethod
    def backward(ctx, gradient):
        own = torch.zeros(1)
        dist.reduce_scatter_tensor(own, gradient)
        return own


def test_an_autograd_function_supplies_its_own_backward():
    def program(_rank, x):
        (x * Gather.apply(x * 1).sum()).sum().backward()
        return x.grad.item()

    assert silently(program) == [6, 6]


def gather_through_torch(rank):
    torch.distributed.init_process_group("dist_c10d")
    x, parts = torch.tensor([rank + 1.0], requires_grad=True), [torch.zeros(1), torch.zeros(1)]
    torch.distributed.all_gather(parts, x * 1)
    (x * sum(parts)).backward()
    torch.distributed.destroy_process_group()
    return x.grad.item(), parts[rank].requires_grad


def test_the_backend_for_torch_distributed_keeps_torchs_rules():
    with processes.Job(2) as job:
        job.start_all(gather_through_torch)
        assert job.results() == [(3, False)] * 2
