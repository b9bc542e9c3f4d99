"""Point-to-point messages: matching, order and independence from collectives."""

import torch

import dist_c10d as dist
from support.errors import raises

from .member import Promise
from .registry import check
from .trial import scripted

# Small and large messages may travel by different routes, and must not overtake each other.
LENGTHS = [1, 70_001, 0, 5, 600_011, 2]


def _message(member, sender, index):
    return torch.arange(LENGTHS[index], device=member.device) + 10 * sender + index


def _buffer(member, index):
    return member.full((LENGTHS[index],), -1, dtype=torch.int64)


@check(world_sizes=(3,))
def blocking_messages_pass_down_a_chain(member):
    for index in range(len(LENGTHS)):
        if member.rank > 0:
            x = _buffer(member, index)
            sender = member.ranks[member.previous]
            assert dist.recv(x, sender, member.group) == sender
            assert torch.equal(x, _message(member, member.previous, index))
        if member.next > 0:
            dist.send(_message(member, member.rank, index), member.ranks[member.next], member.group)


def _op(member, name, tensor, peer):
    return dist.P2POp(name, tensor, None, member.group, 0, peer)


def _run_batch(ops: list[dist.P2POp]):
    dist.wait_all(dist.batch_isend_irecv(ops))


@check(world_sizes=(2, 4))
def a_batch_progresses_together_and_keeps_its_order(member):
    """Everyone lists its receives first, from every other member."""
    others = [r for r in range(member.size) if r != member.rank]
    pairs = [(r, index) for r in reversed(others) for index in range(len(LENGTHS))]
    for run in (_run_batch, scripted(_run_batch)):
        buffers = [_buffer(member, index) for _, index in pairs]
        ops = [_op(member, "irecv", x, r) for x, (r, _) in zip(buffers, pairs, strict=True)]
        run(ops + [_op(member, "isend", _message(member, member.rank, i), r) for r, i in pairs])
        for x, (r, index) in zip(buffers, pairs, strict=True):
            assert torch.equal(x, _message(member, r, index))


@check()
def a_batch_meets_single_messages_and_may_send_what_it_overwrites(member):
    x = _message(member, member.rank, 1)
    if member.rank == 0:
        ops = [_op(member, dist.irecv, x, 1), _op(member, dist.isend, x, 1)]
        receive, send = dist.batch_isend_irecv(ops)
        assert receive.source_rank() == member.ranks[1]
        send.wait()
    elif member.rank == 1:
        dist.recv(x, group=member.group, group_src=0)
        dist.send(x + 10, group=member.group, group_dst=0)
    if member.rank < 2:
        assert torch.equal(x, _message(member, 1 - member.rank, 1))


@check()
def a_batch_with_one_bad_message_sends_nothing(member):
    x, peer = _buffer(member, 3), member.next
    send = _op(member, "isend", x.clone(), peer)
    for bad in (
        [_op(member, "isend", x, member.size)],
        [_op(member, "isend", x, None)],
        [_op(member, "send", x, peer)],
        [_op(member, "irecv", x, peer), _op(member, "irecv", x[1:], peer)],
        [dist.P2POp("isend", x, member.ranks[peer], "another group")],
    ):
        with raises("InvalidArgument"):
            dist.batch_isend_irecv([send, *bad])
    sent = _message(member, member.rank, 3)
    _run_batch([_op(member, "isend", sent, peer), _op(member, "irecv", x, member.previous)])
    assert torch.equal(x, _message(member, member.previous, 3))


def _send_all_to_next(member, tags):
    return [
        dist.isend(_message(member, member.rank, i), None, member.group, tag, member.next)
        for i, tag in enumerate(tags)
    ]


@check(Promise.ORDER | Promise.DUPLEX)
def messages_with_one_tag_keep_their_order(member):
    buffers = [_buffer(member, index) for index in range(len(LENGTHS))]
    receives = [dist.irecv(x, group=member.group, group_src=member.previous) for x in buffers]
    dist.wait_all(receives[::-1] + _send_all_to_next(member, [0] * len(LENGTHS)))
    for index, x in enumerate(buffers):
        assert torch.equal(x, _message(member, member.previous, index))


@check(Promise.TAGS)
def tags_are_received_in_any_order(member):
    tags = [3, 0, 1, 32_000, 7, 2]
    sends = _send_all_to_next(member, tags)
    for index in reversed(range(len(tags))):
        x = _buffer(member, index)
        dist.recv(x, group=member.group, tag=tags[index], group_src=member.previous)
        assert torch.equal(x, _message(member, member.previous, index))
    dist.wait_all(sends)


@check(Promise.ANY_SOURCE, world_sizes=(4,))
def any_source_receives_name_the_sender(member):
    for index in (0, 1):
        if member.rank == 0:
            senders = []
            for turn in range(1, member.size):
                x = _buffer(member, index)
                if turn % 2:
                    senders.append(dist.recv(x, group=member.group))
                else:
                    senders.append(dist.irecv(x, group=member.group).source_rank())
                assert torch.equal(x, _message(member, member.ranks.index(senders[-1]), index))
            assert sorted(senders) == sorted(member.ranks[1:])
        else:
            dist.send(_message(member, member.rank, index), group=member.group, group_dst=0)
        dist.barrier(member.group)


@check(Promise.ANY_SOURCE | Promise.TAGS)
def an_any_source_receive_takes_only_its_tag(member):
    sends = _send_all_to_next(member, [1, 2])
    for index in (1, 0):
        x = _buffer(member, index)
        assert dist.recv(x, group=member.group, tag=index + 1) == member.ranks[member.previous]
        assert torch.equal(x, _message(member, member.previous, index))
    dist.wait_all(sends)


@check(Promise.ORDER | Promise.DUPLEX)
def unmatched_messages_hold_up_no_collective(member):
    sends = _send_all_to_next(member, [0] * len(LENGTHS))
    member.assert_in_step()
    for index in range(len(LENGTHS)):
        dist.recv(_buffer(member, index), group=member.group, group_src=member.previous)
    dist.wait_all(sends)

    x = _buffer(member, 0)
    receive = dist.irecv(x, group=member.group, group_src=member.previous)
    member.assert_in_step()
    dist.wait_all([receive, *_send_all_to_next(member, [0])])
    assert torch.equal(x, _message(member, member.previous, 0))


@check(Promise.ORDER)
def a_pending_collective_holds_up_no_message(member):
    x = member.tensor([member.rank])
    if member.rank == 0:
        barrier = dist.barrier(member.group, async_op=True)
        dist.send(x, group=member.group, group_dst=1)
        barrier.wait()
        return
    if member.rank == 1:
        dist.recv(x, group=member.group, group_src=0)
        assert x.item() == 0
    dist.barrier(member.group)
