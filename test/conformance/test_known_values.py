"""Inputs that stock Gloo gets wrong, with the right answers written out."""

import math
import time

import pytest
import torch

import dist_c10d as dist
from support import processes
from support.board import wait_until
from support.errors import raises


def test_a_column_is_reduced_and_its_neighbour_left_alone(backend):
    def reduce_column(rank):
        b = torch.arange(6).view(3, 2) + 10 * rank
        dist.all_reduce(b[:, 0])
        return b.t().tolist()

    assert dist.run_local(reduce_column, 2, backend) == [
        [[10, 14, 18], [1, 3, 5]],
        [[10, 14, 18], [11, 13, 15]],
    ]


def test_an_expanded_output_is_refused(backend):
    with raises("InvalidArgument", "overlap"):
        dist.run_local(lambda _: dist.all_reduce(torch.ones(1).expand(64)), 2, backend)


def test_a_conjugate_view_is_sent_conjugated(backend):
    def exchange(rank):
        x = torch.tensor([1 + 2j]).conj() if rank == 0 else torch.tensor([0j])
        dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        return x.item()

    assert dist.run_local(exchange, 2, backend) == [1 - 2j, 1 - 2j]


def test_reduce_writes_only_on_the_destination(backend):
    def reduce(rank):
        x = torch.tensor([10**rank])
        dist.reduce(x, 0)
        return x.item()

    assert dist.run_local(reduce, 3, backend) == [111, 10, 100]


def all_reduced(backend, op, tensors):
    dist.run_local(lambda rank: dist.all_reduce(tensors[rank], op), len(tensors), backend)
    return torch.stack(tensors)


def test_nan_wins_max(backend):
    tensors = [torch.full((4,), math.nan), torch.ones(4)]
    assert all_reduced(backend, dist.ReduceOp.MAX, tensors).isnan().all()


def test_a_float16_average_does_not_overflow(backend):
    tensors = [torch.tensor(40000, dtype=torch.float16) for _ in range(4)]
    assert all_reduced(backend, dist.ReduceOp.AVG, tensors).tolist() == [40000] * 4


def test_an_integer_average_is_refused(backend):
    def average(_rank):
        x = torch.tensor([2, 4])
        with raises("InvalidArgument", "avg"):
            dist.all_reduce(x, "avg")
        return x.tolist()

    assert dist.run_local(average, 2, backend) == [[2, 4], [2, 4]]


def test_all_to_all_in_place(backend):
    def exchange(rank):
        for _ in range(20):
            x = torch.arange(4) + 10 * rank
            dist.all_to_all_single(x, x)
            assert x.tolist() == [[0, 1, 10, 11], [2, 3, 12, 13]][rank]

    dist.run_local(exchange, 2, backend)


def test_all_to_all_does_not_reinterpret_bits(backend):
    output = torch.zeros(2, dtype=torch.int32)
    with raises("InvalidArgument"):
        dist.run_local(lambda _: dist.all_to_all_single(output, torch.ones(2)), 2, backend)
    assert output.tolist() == [0, 0]


def test_complex_numbers_are_gathered(backend):
    def gather(rank):
        outputs = [torch.tensor(0j), torch.tensor(0j)]
        dist.all_gather(outputs, torch.tensor(complex(rank, 5)))
        return [x.item() for x in outputs]

    assert dist.run_local(gather, 2, backend) == [[5j, 1 + 5j]] * 2


def test_two_asynchronous_sums_of_one_tensor(backend):
    def sum_twice(_rank):
        for _ in range(30):
            x = torch.ones(1000)
            dist.wait_all([dist.all_reduce(x, async_op=True) for _ in range(2)])
            assert x.eq(4).all()

    dist.run_local(sum_twice, 2, backend)


def test_backward_notices_a_reduced_saved_tensor(backend):
    def step(_rank):
        y = torch.ones(2, requires_grad=True).exp()
        dist.all_reduce(y.detach())
        y.sum().backward()

    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        dist.run_local(step, 2, backend)


def test_a_send_is_polled_and_a_receive_waited_for_twice(backend):
    def exchange(rank):
        x = torch.tensor([7 - rank])
        if rank == 0:
            wait_until(dist.isend(x, 1).is_completed, 30, "the send")
        else:
            work = dist.irecv(x, 0)
            assert work.wait() and work.wait()
        dist.all_reduce(x)
        return x.item()

    assert dist.run_local(exchange, 2, backend) == [14, 14]


def drop_a_send(rank):
    if rank == 0:
        dist.isend(torch.arange(100_000), 1)
        return None
    time.sleep(0.3)
    x = torch.zeros(100_000, dtype=torch.int64)
    dist.recv(x, 0)
    return x


def test_a_dropped_send_is_delivered_late(backend):
    assert torch.equal(processes.run(drop_a_send, 2, backend)[1], torch.arange(100_000))


@pytest.mark.parametrize("dst", [5, -1, 0])
def test_a_send_to_nobody_or_oneself_is_refused(backend, dst):
    def send(rank):
        if rank == 0:
            with raises("InvalidArgument"):
                dist.send(torch.ones(1), dst)
        dist.barrier()

    dist.run_local(send, 2, backend)


def test_a_refusal_by_one_member_pairs_no_call_with_a_later_one(backend):
    def reduce_twice(rank):
        x = torch.ones(2)
        with raises("InvalidArgument" if rank == 0 else "Mismatch"):
            dist.all_reduce(x, "band" if rank == 0 else "sum")
        with raises("Mismatch"):
            dist.all_reduce(x)
        return x.tolist()

    assert dist.run_local(reduce_twice, 2, backend) == [[1, 1], [1, 1]]


def reduce_over_two_gib(rank):
    period, repeats = 251, 2**31 // 251 + 4099
    pattern = torch.arange(period, dtype=torch.uint8)
    x = (pattern + rank).repeat(repeats)
    dist.all_reduce(x)
    expected = pattern + pattern + 1
    return x.numel(), all(rows.eq(expected).all() for rows in x.view(-1, period).split(2**18))


@pytest.mark.on_request
@pytest.mark.deadline(300)
def test_a_tensor_of_over_two_gib_is_reduced(backend):
    for count, is_right in processes.run(reduce_over_two_gib, 2, backend, within=280):
        assert count > 2**31 and is_right
