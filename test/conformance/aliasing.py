"""Arguments that share memory: the call gives the right value, or is refused."""

import torch

import dist_c10d as dist
from support.errors import raises

from .registry import check

# One fits any transport's buffer, and the other is overwritten while it is still being read.
LENGTHS = (3, 300_001)


def _rows(member, owner, length):
    """One row for each member, with no value that another row or owner has."""
    count = member.size * length
    values = torch.arange(owner * count, (owner + 1) * count, device=member.device)
    return values.view(member.size, length)


@check(world_sizes=(1, 3))
def all_to_all_may_write_over_its_input(member):
    for length in LENGTHS:
        expected = torch.stack([_rows(member, r, length)[member.rank] for r in range(member.size)])
        x = _rows(member, member.rank, length)
        dist.all_to_all_single(x, x, group=member.group)
        assert torch.equal(x, expected)

        x = _rows(member, member.rank, length)
        dist.all_to_all(list(x), list(x), member.group)
        assert torch.equal(x, expected)

        x = _rows(member, member.rank, length)
        dist.all_to_all(list(x)[::-1], list(x), member.group)
        assert torch.equal(x, expected.flip(0))


@check(world_sizes=(3,))
def all_to_all_may_send_one_output_to_all(member):
    for length in LENGTHS:
        for shift in (0, 1):
            row = (member.rank + shift) % member.size
            x = _rows(member, member.rank, length)
            dist.all_to_all(list(x), [x[row]] * member.size, member.group)
            for r in range(member.size):
                assert torch.equal(x[r], _rows(member, r, length)[(r + shift) % member.size])


@check(world_sizes=(3,))
def all_gather_may_read_any_part_of_its_output(member):
    for length in LENGTHS:
        for shift in (0, 1):
            x = _rows(member, member.rank, length)
            dist.all_gather_into_tensor(x, x[(member.rank + shift) % member.size], member.group)
            for r in range(member.size):
                assert torch.equal(x[r], _rows(member, r, length)[(r + shift) % member.size])


@check(world_sizes=(3,))
def reduce_scatter_may_write_any_part_of_its_input(member):
    for length in LENGTHS:
        total = sum(_rows(member, r, length)[member.rank] for r in range(member.size))
        for row in (member.rank, member.next):
            x = _rows(member, member.rank, length)
            expected = x.clone()
            expected[row] = total
            dist.reduce_scatter_tensor(x[row], x, group=member.group)
            assert torch.equal(x, expected)


@check(world_sizes=(3,))
def reduce_scatter_may_send_its_output_to_all(member):
    for length in LENGTHS:
        x = _rows(member, member.rank, length)[0]
        dist.reduce_scatter(x, [x] * member.size, group=member.group)
        assert torch.equal(x, sum(_rows(member, r, length)[0] for r in range(member.size)))


@check()
def functional_calls_see_pending_collectives(member):
    total = sum(range(1, member.size + 1))
    for call in (
        lambda x: dist.functional.broadcast(x, group=member.group, group_src=0),
        lambda x: dist.functional.copy_to_group(x, member.group),
        lambda x: dist.functional.all_reduce(x, "max", member.group),
    ):
        x = member.full((LENGTHS[1],), member.rank + 1)
        dist.all_reduce(x, group=member.group, async_op=True)
        assert call(x).eq(total).all()


@check(world_sizes=(3,))
def send_recv_may_use_one_tensor(member):
    for length in LENGTHS:
        x = _rows(member, member.rank, length)
        dist.send_recv(x, member.ranks[member.next], x, member.ranks[member.previous], member.group)
        assert torch.equal(x, _rows(member, member.previous, length))


@check()
def inputs_may_overlap_themselves_and_each_other(member):
    expanded = member.tensor([float(member.rank)]).expand(4)
    gathered = member.full((member.size, 4), -1)
    dist.all_gather_into_tensor(gathered, expanded, member.group)
    assert gathered.tolist() == [[r] * 4 for r in range(member.size)]

    total = member.full((4,), -1)
    dist.reduce_scatter(total, [expanded] * member.size, group=member.group)
    assert total.tolist() == [sum(range(member.size))] * 4


@check()
def outputs_may_interleave(member):
    table = member.full((3, member.size), -1)
    dist.all_gather(list(table.unbind(1)), member.full((3,), member.rank), member.group)
    assert table.tolist() == [list(range(member.size))] * 3


@check()
def outputs_that_overlap_are_refused(member):
    memory, group = member.full((64,), 1), member.group
    x = member.full((4,), 2)
    for call in (
        lambda: dist.all_reduce(memory[:1].expand(64), group=group),
        lambda: dist.all_reduce(memory.unfold(0, 4, 2), group=group),
        lambda: dist.all_gather_into_tensor(memory[:4].expand(member.size, 4), x, group),
        lambda: dist.all_gather([memory[:4]] * member.size, x, group),
        lambda: dist.all_gather([memory[r : r + 4] for r in range(member.size)], x, group),
        lambda: dist.all_reduce_coalesced([memory, memory[8:16]], group=group),
        lambda: dist.recv(memory[:1].expand(4), group=group, group_src=member.previous),
    ):
        with raises("InvalidArgument", "overlap"):
            call()
    assert memory.eq(1).all()
