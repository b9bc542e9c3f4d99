"""Members that disagree are told who passed what, before anything is written."""

import pytest
import torch
from remote_ranks import group_of, me, on_both_backends, state, total

import dist_c10d as dist

pytestmark = on_both_backends

LARGE = 3_000_000


def all_reduce(x):
    dist.all_reduce(x)


def attempt(call, count=4, dtype=torch.float32):
    me.x = torch.full((count,), 7, dtype=dtype)
    call(me.x)


def is_untouched():
    return bool((me.x == 7).all())


# What ranks 0 and 1 do, what rank 2 does, and the words that tell the two apart.
DISAGREEMENTS = {
    "size": ((all_reduce, 444), (all_reduce, 888), ["444", "888"]),
    "large size": ((all_reduce, LARGE), (all_reduce, LARGE + 1), [f"{LARGE}", f"{LARGE + 1}"]),
    "small and large": ((all_reduce, 444), (all_reduce, LARGE), ["444", f"{LARGE}"]),
    "empty": ((all_reduce, 444), (all_reduce, 0), ["444"]),
    "dtype": ((all_reduce,), (all_reduce, 4, torch.int32), ["Float", "Int"]),
    "op": ((all_reduce,), (lambda x: dist.all_reduce(x, "max"),), ["sum", "max"]),
    "collective": ((all_reduce,), (lambda x: dist.broadcast(x, 0),), ["all_reduce", "broadcast"]),
    "barrier": ((all_reduce,), (lambda x: dist.barrier(),), ["all_reduce", "barrier"]),
    "root": ((lambda x: dist.broadcast(x, 0),), (lambda x: dist.broadcast(x, 1),), ["broadcast"]),
    "asynchronous": (
        (lambda x: dist.all_reduce(x, async_op=True).wait(), 444),
        (all_reduce, 888),
        ["444", "888"],
    ),
    # Only ranks 0 and 2 disagree about what passes between them, yet rank 1 must hear of it.
    "one pair's split": (
        (lambda x: dist.all_to_all_single(x, torch.ones(3)), 3),
        (lambda x: dist.all_to_all_single(x, torch.ones(3), [2, 1, 1], [1, 1, 1]), 4),
        ["all_to_all"],
    ),
}


@pytest.mark.parametrize("about", DISAGREEMENTS)
def test_disagreement_fails_every_member_and_writes_nothing(backend, about):
    usual, odd, words = DISAGREEMENTS[about]
    with group_of(3, backend) as ranks:
        calls = ranks[:2].start(attempt, *usual)
        calls.append(ranks[2].start(attempt, *odd))
        calls.fail_with("Mismatch", "rank 2", '"world"', *words)
        assert ranks.run(is_untouched) == [True] * 3
        assert ranks.run(state) == [("Mismatch", [])] * 3
        ranks[0].start(total).fail_with("Mismatch", *words)


def test_functional_calls_compare_shapes(backend):
    with group_of(2, backend) as ranks:
        shapes = [(2, 3), (3, 2)]
        calls = ranks.start(lambda: dist.functional.all_gather(torch.ones(shapes[me.rank]), 1))
        calls.fail_with("Mismatch")


def test_a_failed_group_leaves_the_others_working(backend):
    with group_of(2, backend) as ranks:
        ranks.run(dist.new_group, name="tp")
        ranks.start(lambda: total("tp", count=4 + me.rank)).fail_with("Mismatch", '"tp"')
        assert ranks.run(total) == [11, 11]


def test_calls_queued_behind_a_mismatch_fail_with_it(backend):
    def queue_two():
        me.x = torch.full((4,), 7.0)
        dist.all_reduce(torch.ones(444 * (me.rank + 1)), async_op=True)
        dist.all_reduce(me.x, async_op=True).wait()

    with group_of(2, backend) as ranks:
        ranks.start(queue_two).fail_with("Mismatch", "444", "888")
        assert ranks.run(is_untouched) == [True, True]


@pytest.mark.parametrize(
    ("count", "dtype"),
    [(443, torch.float32), (445, torch.float32), (LARGE, torch.float32), (444, torch.int32)],
)
def test_a_message_must_fit_its_buffer_exactly(backend, count, dtype):
    with group_of(3, backend) as ranks:
        bystander = ranks[2].start(dist.barrier)
        send = ranks[0].start(lambda: dist.send(torch.ones(count, dtype=dtype), 1))
        ranks[1].start(attempt, lambda x: dist.recv(x, 0), 444).fail_with("Mismatch", "444")
        assert ranks[1].run(is_untouched)
        assert send.outcome().kind in (None, "Mismatch")
        ranks[0].start(dist.barrier).fail_with("Mismatch", "444")
        bystander.fail_with("Mismatch", "444")


REFUSALS = {
    "InvalidArgument": lambda: dist.all_reduce(torch.ones(1).expand(4)),
    "WrongShard": lambda: dist.all_reduce(torch.ones(4), group=dist.ProcessGroup("world", size=9)),
}


@pytest.mark.parametrize("kind", REFUSALS)
def test_members_carry_on_if_all_refuse(backend, kind):
    with group_of(2, backend) as ranks:
        # One after the other: a refusal does not wait for the peer.
        for rank in ranks:
            rank.start(REFUSALS[kind]).fail_with(kind)
        assert ranks.run(total) == [11, 11]
        assert ranks.run(state) == [(None, [])] * 2


@pytest.mark.parametrize("kind", REFUSALS)
def test_a_lone_refusal_is_not_paired_with_the_next_call(backend, kind):
    with group_of(2, backend) as ranks:
        ranks[1].start(REFUSALS[kind]).fail_with(kind)
        ranks.start(attempt, all_reduce).fail_with("Mismatch", "rank 1")
        assert ranks.run(is_untouched) == [True, True]


def test_a_lone_refusal_frees_the_peer_without_another_call(backend):
    with group_of(2, backend) as ranks:
        waiting = ranks[0].start(total)
        ranks[1].start(REFUSALS["InvalidArgument"]).fail_with("InvalidArgument")
        waiting.fail_with("Mismatch", "rank 1")


def test_other_local_errors_take_no_place_in_the_order(backend):
    with group_of(2, backend) as ranks:
        ranks[1].start(total, "absent").fail_with("GroupNotFound", "absent", "world")
        ranks[1].start(lambda: dist.send(torch.ones(1), 5)).fail_with("InvalidArgument")
        assert ranks.run(total) == [11, 11]


REJECTED_CALLS = {
    "a list for a tensor": lambda x: dist.all_reduce([1.0], group="tp"),
    "an unknown keyword": lambda x: dist.all_reduce(x, "sum", "tp", colour=1),
    "a missing argument": lambda x: dist.all_gather_into_tensor(x, group=dist.ProcessGroup("tp")),
    "functional": lambda x: dist.functional.all_reduce(x, 1.5, "tp"),
    "classic": lambda x: dist.ProcessGroup("tp").allreduce(None),
}


@pytest.mark.parametrize("name", REJECTED_CALLS)
def test_a_call_whose_arguments_python_rejects_keeps_its_place(backend, name):
    def fail_and_carry_on():
        with pytest.raises((RuntimeError, TypeError)):
            REJECTED_CALLS[name](torch.ones(4))
        return total("tp")

    with group_of(2, backend) as ranks:
        ranks.run(dist.new_group, name="tp")
        assert ranks.run(fail_and_carry_on) == [11, 11]
        calls = [ranks[0].start(fail_and_carry_on), ranks[1].start(total, "tp")]
        for call in calls:
            call.fail_with("Mismatch", ranks[0].label, "refused all")
        assert ranks.run(total) == [11, 11]
