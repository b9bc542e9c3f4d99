"""A timeout comes on time, names who was missing, and ends all writing."""

import signal
import time
from datetime import timedelta

import proc_files
import pytest
import torch
from remote_ranks import (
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

# The members are asked where they are before a timeout is raised, which takes up to 0.3 s.
LATENESS_SECONDS = 0.5


def start_all_reduce(**options):
    me.x = torch.ones(4)
    me.work = dist.all_reduce(me.x, async_op=True, **options)


@pytest.mark.parametrize("victim", [2, 0], ids=["a follower", "the store's server"])
def test_a_stopped_rank_is_named_on_time(backend, victim):
    def attempt():
        with group_of(3, backend) as ranks:
            ranks[victim].stop()
            others = ranks.without(victim)
            errors = others.start(total, timeout_ms=400).fail_with("Timeout", ranks[victim].label)
            assert others.run(state) == [("Timeout", [victim])] * 2
            assert max(error.seconds for error in errors) >= 0.4

            ranks[victim].signal(signal.SIGCONT)
            ranks[victim].run(hear_of_a_failure)
            ranks[victim].start(total).fail_with("Timeout")
            return max(error.seconds for error in errors)

    within(0.4 + LATENESS_SECONDS, attempt)


def test_monitored_barrier_names_every_missing_rank_and_no_other(backend):
    with group_of(4, backend) as ranks:
        assert ranks.run(dist.monitored_barrier) == [None] * 4
        present = ranks.without(0, 2)
        calls = present.start(dist.monitored_barrier, timeout_ms=500)
        calls.fail_with("Timeout", ranks[0].label, ranks[2].label)
        assert present.run(state) == [("Timeout", [0, 2])] * 2


def test_a_subgroups_own_timeout_applies_and_names_global_ranks(backend):
    with group_of(3, backend) as ranks:
        ranks[1:].run(dist.new_group, [1, 2], timedelta(seconds=1), name="tp")
        error = ranks[1].start(total, "tp").fail_with("Timeout", ranks[2].label, '"tp"')
        assert error.seconds >= 1
        assert ranks[1].run(state, "tp") == ("Timeout", [2])
        assert ranks.run(total) == [111] * 3


def test_one_members_timeout_frees_a_member_that_has_none(backend):
    with group_of(3, backend) as ranks:
        patient = ranks[0].start(total, timeout_ms=-1)
        ranks[1].start(total, timeout_ms=200).fail_with("Timeout", ranks[2].label)
        patient.fail_with("Timeout", ranks[2].label)


def test_a_receive_names_its_silent_sender(backend):
    with group_of(3, backend) as ranks:
        call = ranks[0].start(lambda: dist.recv(torch.empty(4), 2, timeout_ms=100))
        call.fail_with("Timeout", ranks[2].label)
        assert ranks[0].run(state) == ("Timeout", [2])


def test_a_receive_names_the_stopped_rank_that_holds_up_its_sender(backend):
    with group_of(3, backend) as ranks:
        ranks[2].stop()
        held_up = ranks[0].start(total)
        call = ranks[1].start(lambda: dist.recv(torch.empty(4), 0, timeout_ms=300))
        for each in (call, held_up):
            each.fail_with("Timeout", ranks[2].label, "does not answer")


def test_nothing_is_written_after_a_wait_has_expired(backend):
    with group_of(2, backend) as ranks:
        ranks[0].run(start_all_reduce)
        ranks[0].start(lambda: me.work.wait(100)).fail_with("Timeout", ranks[1].label)
        late = ranks[1].start(lambda: dist.all_reduce(torch.ones(4)))
        assert late.outcome().kind in (None, "Timeout")
        time.sleep(0.1)
        assert ranks[0].run(lambda: (me.x.tolist(), me.work.is_completed())) == ([1] * 4, True)
        ranks[0].start(lambda: me.work.wait()).fail_with("Timeout", ranks[1].label)


def test_a_message_that_comes_after_the_timeout_is_not_written(backend):
    def receive():
        me.x = torch.zeros(4)
        dist.irecv(me.x, 1).wait(100)

    with group_of(2, backend) as ranks:
        ranks[1].stop()
        call = ranks[0].start(receive)
        call.fail_with("Timeout")
        ranks[1].signal(signal.SIGCONT)
        assert ranks[1].start(lambda: dist.send(torch.ones(4), 0)).outcome().kind in (
            None,
            "Timeout",
        )
        time.sleep(0.1)
        assert ranks[0].run(lambda: me.x.tolist()) == [0] * 4


def test_work_times_out_though_nobody_waits_for_it(backend):
    def poll():
        while not me.work.is_completed():
            time.sleep(0.01)

    with group_of(2, backend) as ranks:
        ranks[0].run(start_all_reduce, timeout_ms=100)
        ranks[0].run(poll)
        assert ranks[0].run(state) == ("Timeout", [1])


def test_a_follower_without_a_limit_waits_idly_and_still_notices_a_death(backend):
    def next_request():
        return dist.share(torch.tensor(42) if me.rank == 0 else None, 0, "tp", timeout_ms=-1).item()

    with group_of(2, backend) as ranks:
        leader, follower = ranks
        ranks.run(dist.new_group, timeout=timedelta(seconds=1), name="tp")
        waiting = ranks[1:].start(next_request).blocked(0.2)
        cpu_before = proc_files.cpu_seconds(follower.pid)
        waiting.blocked(1.3)
        assert proc_files.cpu_seconds(follower.pid) - cpu_before < 0.05
        assert leader.run(next_request) == 42
        assert waiting.values() == [42]

        waiting = ranks[1:].start(next_request).blocked()
        leader.kill()
        waiting.fail_with("PeerLost", leader.label)


def test_a_stopped_rank_ends_a_wait_that_has_no_limit(backend):
    with group_of(3, backend) as ranks:
        ranks.run(dist.new_group, timeout=timedelta(seconds=1), name="tp")
        waiting = ranks[1:].start(dist.share, None, 0, "tp", timeout_ms=-1).blocked(1.5)
        ranks[0].stop()
        waiting.fail_with("Timeout", ranks[0].label, "does not answer")


def test_a_job_that_is_suspended_for_longer_than_its_timeout_carries_on(backend):
    def work():
        x, message = torch.tensor(10**me.rank), torch.empty(1)
        pending = [
            dist.all_reduce(x, group="pair", async_op=True),
            dist.irecv(message, 1 - me.rank, "pair"),
            dist.isend(torch.tensor([me.rank + 5.0]), 1 - me.rank, "pair"),
        ]
        dist.new_group(timeout=timedelta(seconds=2), name="tp")
        dist.wait_all(pending)
        return x.item(), message.item(), total("tp")

    with group_of(2, backend) as ranks:
        ranks.run(dist.new_group, timeout=timedelta(seconds=2), name="pair")
        early = ranks[:1].start(work).blocked(0.2)
        for rank in ranks:
            rank.stop()
        time.sleep(2.5)
        for rank in ranks:
            rank.signal(signal.SIGCONT)
        early.blocked(0.3)
        early.append(ranks[1].start(work))
        assert early.values() == [(11, 6, 11), (11, 5, 11)]
