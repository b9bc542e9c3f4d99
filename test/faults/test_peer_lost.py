"""A member that dies is named by every survivor; one that says goodbye fails only who needs it."""

import os
import time

import pytest
import torch
from remote_ranks import (
    exchange,
    group_of,
    hear_of_a_failure,
    me,
    on_both_backends,
    state,
    total,
    within,
)

import dist_c10d as dist

pytestmark = on_both_backends


@pytest.mark.parametrize("victim", [3, 0], ids=["a follower", "the store's server"])
def test_every_survivor_names_the_dead_rank_within_a_second(backend, victim):
    def attempt():
        with group_of(4, backend) as ranks:
            survivors = ranks.without(victim)
            calls = survivors.start(total).blocked()
            killed_at = ranks[victim].kill()
            errors = calls.fail_with("PeerLost", ranks[victim].label, 'all_reduce #1 on "world"')
            assert survivors.run(state) == [("PeerLost", [victim])] * 3
            return max(error.ended for error in errors) - killed_at

    within(1.0, attempt)


WAITS = {
    "recv": lambda: dist.recv(torch.empty(4), 2),
    "recv from anyone": lambda: dist.recv(torch.empty(4)),
    "recv from a survivor": lambda: dist.recv(torch.empty(4), 1 - me.rank),
    "large send": lambda: dist.send(torch.ones(8_000_000), 2),
    "work": lambda: dist.barrier(async_op=True).wait(),
    "future": lambda: dist.barrier(async_op=True).get_future().wait(),
    "share": lambda: dist.share(None, 2),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_death_ends_any_wait(backend, wait):
    with group_of(3, backend) as ranks:
        ranks[2].stop()
        calls = ranks[:2].start(WAITS[wait]).blocked()
        ranks[2].kill()
        calls.fail_with("PeerLost", ranks[2].label)


def test_a_death_in_the_middle_of_a_transfer_stops_all_writes(backend):
    def reduce_until_it_fails():
        me.x = torch.ones(4_000_000)
        while True:
            dist.all_reduce(me.x, "max")

    with group_of(3, backend) as ranks:
        calls = ranks.start(reduce_until_it_fails).blocked(0.2)
        ranks[1].kill()
        del calls[1]
        calls.fail_with("PeerLost", ranks[1].label)
        survivors = ranks.without(1)
        survivors.run(lambda: me.x.zero_().numel())
        time.sleep(0.1)
        assert survivors.run(lambda: int(me.x.count_nonzero())) == [0, 0]


def test_a_late_member_reports_the_first_cause_and_not_its_echo(backend):
    with group_of(4, backend) as ranks:
        first = ranks[1].start(total)
        ranks[3].kill()
        first.fail_with("PeerLost", ranks[3].label)
        ranks[1].kill()  # as a program does that has met an error
        for error in ranks.without(1, 3).start(total).fail_with("PeerLost", ranks[3].label):
            assert ranks[1].label not in error.message


def test_a_mismatch_outlives_the_members_that_exit_because_of_it(backend):
    with group_of(3, backend) as ranks:
        send = ranks[0].start(lambda: dist.send(torch.ones(888), 1))
        ranks[1].start(lambda: dist.recv(torch.ones(444), 0)).fail_with("Mismatch")
        send.outcome()
        ranks[1].start(os._exit, 1)
        assert ranks[1].process.exit_code() == 1
        ranks.without(1).start(total).fail_with("Mismatch", "444", "888")


def test_a_death_fails_only_the_groups_of_the_dead(backend):
    with group_of(3, backend) as ranks:
        ranks[:2].run(dist.new_group, [0, 1], name="whole")
        ranks[1:].run(dist.new_group, [1, 2], name="broken")
        ranks[2].kill()
        ranks[1].start(total, "broken").fail_with("PeerLost", ranks[2].label, '"broken"')
        assert ranks[1].run(state, "broken") == ("PeerLost", [2])
        assert ranks[:2].run(total, "whole") == [11, 11]


def test_a_goodbye_fails_only_calls_that_need_the_member(backend):
    with group_of(3, backend) as ranks:
        ranks[2].run(dist.destroy_process_group)
        ranks[2].kill()
        assert ranks[:2].run(exchange) == [6, 5]
        assert ranks[:2].run(state) == [(None, [])] * 2
        ranks[:2].start(total).fail_with("PeerLost", ranks[2].label)


@pytest.mark.parametrize("wait", ["recv", "work"])
def test_a_goodbye_ends_a_wait_for_the_member(backend, wait):
    with group_of(3, backend) as ranks:
        calls = ranks[:2].start(WAITS[wait]).blocked()
        ranks[2].run(lambda: dist.ProcessGroup("world").shutdown())
        calls.fail_with("PeerLost", ranks[2].label)


def test_a_member_may_leave_straight_after_its_last_call(backend):
    def work_and_leave():
        sums = []
        for _ in range(10):
            group = dist.new_group(name="brief")
            sums.append(total(group, count=200_000))
            group.shutdown()
        return sums

    with group_of(3, backend) as ranks:
        assert ranks.run(work_and_leave) == [[111] * 10] * 3


@pytest.mark.parametrize("listeners", [[0], [0, 2]], ids=["one", "the leaver too"])
def test_a_receive_that_a_goodbye_ends_spares_the_leavers_last_collective(backend, listeners):
    def last_call(turn):
        me.group = dist.new_group(name=f"brief{turn}")
        if me.rank in listeners:
            me.receive = dist.irecv(torch.empty(1), 2 - me.rank, me.group)
        x, root = torch.full((300_000,), 10**me.rank), turn % 2
        dist.reduce(x, root, group=me.group)
        if me.rank == 2:
            me.group.shutdown()
        return int(x[-1]) if me.rank == root else 0

    with group_of(3, backend) as ranks:
        for turn in range(20):
            assert sum(ranks.run(last_call, turn)) == 111
            ranks[0].start(lambda: me.receive.wait()).fail_with("PeerLost", ranks[2].label)
            ranks[:2].run(hear_of_a_failure, f"brief{turn}")
            assert ranks[:2].run(state, f"brief{turn}") == [("PeerLost", [2])] * 2


def test_a_message_outlives_its_senders_goodbye(backend):
    def send_and_leave():
        dist.isend(torch.arange(4.0), 0)
        dist.destroy_process_group()

    def receive():
        x = torch.empty(4)
        dist.recv(x, 1)
        return x.tolist()

    with group_of(2, backend) as ranks:
        leaving = ranks[1].start(send_and_leave)
        time.sleep(0.1)
        assert ranks[0].run(receive) == [0, 1, 2, 3]
        leaving.value()
