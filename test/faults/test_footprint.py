"""What a job holds while it runs stays bounded, and nothing is left when it ends."""

import os
import socket

import proc_files
import pytest
import torch
from remote_ranks import group_of, join, me, on_both_backends, processes_of, total

import dist_c10d as dist
from support.board import wait_until

MIB = 2**20


def test_shm_maps_at_most_8_mib_per_rank_whatever_the_tensors():
    def move_a_lot():
        x = torch.ones(6 * MIB)
        dist.all_to_all_single(torch.empty_like(x), x)
        dist.send_recv(x, (me.rank + 1) % 3, torch.empty_like(x), (me.rank - 1) % 3)
        return total(count=3 * MIB)

    with group_of(3, "shm") as ranks:
        assert ranks.run(move_a_lot) == [111] * 3
        for rank in ranks:
            assert 0 < sum(size for _, size in proc_files.shared_mappings(rank.pid)) <= 3 * 8 * MIB


def test_shm_holds_nothing_that_could_outlive_sigkill(tmp_path):
    with group_of(2, "shm", {"TMPDIR": tmp_path, "XDG_RUNTIME_DIR": tmp_path}) as ranks:
        assert ranks.run(total) == [11, 11]
        ranks[:1].start(dist.new_group, name="half made").blocked(0.1)
        # The kernel frees a memfd and an abstract socket along with their last holder.
        files = [name for rank in ranks for name, _ in proc_files.shared_mappings(rank.pid)]
        assert files
        assert all(name.startswith("/memfd:") for name in files), files
        for family, _, address in proc_files.listeners(ranks[0].pid):
            assert family != socket.AF_UNIX or address.startswith("\0")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("chosen", "exceptions"),
    [(os.SCHED_OTHER, [os.SCHED_BATCH]), (os.SCHED_IDLE, [])],
    ids=["by default", "a user's policy"],
)
def test_only_gloos_thread_gives_up_preempting(chosen, exceptions):
    with processes_of(2) as ranks:
        ranks.run(lambda: os.sched_setscheduler(0, chosen, os.sched_param(0)))
        before = proc_files.scheduling_policies(ranks[0].pid)
        ranks.run(join, "gloo")
        assert ranks.run(total) == [11, 11]
        after = proc_files.scheduling_policies(ranks[0].pid)
    # Threads are counted, because older versions of Gloo give theirs no name.
    changed = [policy for thread, policy in after.items() if policy != before.get(thread, chosen)]
    assert changed == exceptions


@on_both_backends
def test_a_thousand_pending_receives_use_no_more_threads_than_one(backend):
    def post(count):
        inboxes = [torch.zeros(1) for _ in range(count)]
        me.pending = getattr(me, "pending", [])
        for inbox in inboxes:
            number = len(me.pending)
            me.pending.append((inbox, dist.irecv(inbox, 1 + number % 7, tag=number)))

    def answer():
        if me.rank != 0:
            for number in range(me.rank - 1, 1000, 7):
                dist.send(torch.tensor([float(number)]), 0, tag=number)
            return None
        dist.wait_all([work for _, work in me.pending])
        return [int(inbox) for inbox, _ in me.pending]

    with group_of(8, backend) as ranks:
        ranks[:1].run(post, 1)
        with_one = proc_files.thread_count(ranks[0].pid)
        ranks[:1].run(post, 999)
        assert proc_files.thread_count(ranks[0].pid) <= with_one
        assert ranks.run(answer)[0] == list(range(1000))


def holdings(rank):
    return {
        "threads": proc_files.thread_count(rank.pid),
        "descriptors": len(proc_files.descriptors(rank.pid)),
        "shared mappings": len(proc_files.shared_mappings(rank.pid)),
    }


def assert_flat(ranks, work, count, warm_up, allowance):
    """Checks that `work(count)` leaves each rank as `work(warm_up)` left it."""
    ranks.start(work, warm_up).values(within=100)
    before = [(holdings(rank), proc_files.resident_bytes(rank.pid)) for rank in ranks]
    ranks.start(work, count).values(within=3000)
    for rank, (held, resident) in zip(ranks, before, strict=True):
        assert_back_to(rank, held)
        assert proc_files.resident_bytes(rank.pid) - resident < allowance


def assert_back_to(rank, held):
    # A thread stays in /proc for a moment after it has been joined.
    wait_until(
        lambda: all(now <= held[what] for what, now in holdings(rank).items()),
        5,
        f"{holdings(rank)} to fall to {held}",
    )


def full_size(count):
    return pytest.param(count, marks=[pytest.mark.on_request, pytest.mark.deadline(3600)])


@on_both_backends
@pytest.mark.parametrize("count", [40, full_size(1000)])
@pytest.mark.measures_memory
def test_creating_and_destroying_groups_is_flat(backend, count):
    def churn(count):
        for turn in range(count):
            group = dist.new_group(name="brief" if turn % 2 else None)
            dist.barrier(group, async_op=True).wait()
            dist.send_recv(torch.ones(4), 1 - me.rank, torch.ones(4), 1 - me.rank, group)
            dist.destroy_process_group(group)

    with group_of(2, backend) as ranks:
        assert_flat(ranks, churn, count, warm_up=10, allowance=2 * MIB)


@on_both_backends
@pytest.mark.parametrize("count", [None, full_size(1_000_000)], ids=["short", "a million"])
@pytest.mark.measures_memory
def test_small_calls_are_flat(backend, count):
    def chatter(count):
        x, y = torch.zeros(4), torch.zeros(4)
        for _ in range(count // 10):
            dist.all_reduce(x, async_op=True)
            dist.send_recv(x, 1 - me.rank, y, 1 - me.rank)
            for _ in range(8):
                dist.all_reduce(y)

    count = count or (50_000 if backend == "shm" else 2_000)
    with group_of(2, backend) as ranks:
        assert_flat(ranks, chatter, count, warm_up=500, allowance=MIB)


@on_both_backends
def test_failed_and_destroyed_groups_give_everything_back(backend):
    def live_and_fail():
        join(backend)
        dist.irecv(torch.empty(1))
        total(count=1 + me.rank)

    def cycle():
        ranks.start(live_and_fail).fail_with("Mismatch")
        ranks.run(lambda: dist.ProcessGroup("world").rebuild())
        assert ranks.run(total) == [11, 11]
        ranks.run(dist.destroy_process_group)

    with processes_of(2) as ranks:
        cycle()
        before = [holdings(rank) for rank in ranks]
        for _ in range(3):
            cycle()
        for rank, held in zip(ranks, before, strict=True):
            assert_back_to(rank, held | {"shared mappings": 0})
