"""Groups share the process's links, and in a large one most members are no neighbours."""

import resource
import signal

import proc_files
import pytest
import torch
from remote_ranks import PATIENCE_SECONDS, group_of, join, me, processes_of, state, total

import dist_c10d as dist
from support import hosts
from support.board import wait_until
from support.errors import raises

# Rank 1 is rank 0's relay to ranks 9 and 14, and rank 7 alone has its local rank.
PLACEMENT = [0] * 8 + [1] * 5 + [2] * 4
SIZE = len(PLACEMENT)
EVERYONE = int("1" * SIZE)


def make_groups(count):
    return [total(dist.new_group(name=f"group {number}")) for number in range(count)]


def rebuild():
    dist.ProcessGroup("world").rebuild()


def test_more_groups_on_one_host_take_no_more_descriptors():
    with group_of(3, "shm") as ranks:
        before = [len(proc_files.descriptors(rank.pid)) for rank in ranks]
        assert ranks.run(make_groups, 20) == [[111] * 20] * 3
        assert [len(proc_files.descriptors(rank.pid)) for rank in ranks] == before


def test_a_burst_of_goodbyes_reaches_a_stopped_peer():
    """They overflow the one socket, and a goodbye that was dropped would look like a death."""
    with group_of(2, "shm") as ranks:
        ranks.run(make_groups, 150)
        ranks[0].stop()
        for number in range(150):
            ranks[1].run(dist.destroy_process_group, f"group {number}")
        ranks[0].signal(signal.SIGCONT)
        call = ranks[0].start(total, "group 149")
        call.fail_with("PeerLost", ranks[1].label, "has shut the group down")
        assert ranks.run(total) == [11, 11]


@pytest.mark.deadline(300)
def test_faults_are_named_across_relays():
    with group_of(SIZE, "shm+gloo", placement=PLACEMENT) as ranks:
        assert ranks.run(total) == [EVERYONE] * SIZE

        late = ranks.without(10, 15).start(total, timeout_ms=2000)
        late.fail_with("Timeout", ranks[10].label, ranks[15].label, "has not arrived")
        assert ranks.without(10, 15).run(state) == [("Timeout", [10, 15])] * (SIZE - 2)
        ranks.run(rebuild)

        # Those behind a relay that has stopped get no blame.
        ranks[1].stop()
        ranks.without(1).start(total, timeout_ms=2000).fail_with("Timeout", ranks[1].label)
        assert ranks.without(1).run(state) == [("Timeout", [1])] * (SIZE - 1)
        ranks[1].signal(signal.SIGCONT)
        ranks.run(rebuild)

        ranks.run(dist.new_group, name="tp")
        receive = ranks[0].start(lambda: dist.recv(torch.empty(1), 14, group="tp"))
        ranks[14].run(dist.destroy_process_group, "tp")
        receive.fail_with("PeerLost", ranks[14].label, "has shut the group down")
        assert ranks.run(total) == [EVERYONE] * SIZE


@pytest.mark.parametrize("victims", [[9], list(range(8))], ids=["a rank", "the widest host"])
def test_every_survivor_lists_the_killed_and_shrinks(victims, tmp_path):
    url = f"file://{tmp_path}/store"
    with group_of(SIZE, "shm+ucx", placement=PLACEMENT, init_method=url) as ranks:
        survivors = ranks.without(*victims)
        calls = survivors.start(total).blocked()
        for victim in victims:
            ranks[victim].signal(signal.SIGKILL)
        for error in calls.fail_with("PeerLost"):
            assert any(ranks[victim].label in error.message for victim in victims), error.message
        wait_until(
            lambda: survivors.run(state) == [("PeerLost", victims)] * len(survivors),
            PATIENCE_SECONDS,
            "all of them to be listed",
        )
        survivors.run(lambda: dist.ProcessGroup("world").shrink())
        expected = EVERYONE - sum(10**victim for victim in victims)
        assert survivors.run(total) == [expected] * len(survivors)


@pytest.mark.on_request
@pytest.mark.deadline(1200)
def test_32_ranks_on_4_hosts_make_100_groups_with_1024_descriptors():
    def make_and_use():
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        join(None)
        groups = [dist.new_group() for _ in range(100)]
        x = torch.tensor(me.rank)
        sums = {dist.functional.all_reduce(x, group=group).item() for group in groups}
        return sums, {dist.get_backend(group) for group in groups}

    placement = hosts.placement_for("ucx", 32, [rank // 8 for rank in range(32)])
    with processes_of(32, placement=placement) as ranks:
        results = ranks.start(make_and_use).values(within=1100)
        print("descriptors:", max(len(proc_files.descriptors(rank.pid)) for rank in ranks))
    assert results == [({31 * 32 // 2}, {"cpu:shm+ucx,cuda:nccl"})] * 32


def test_many_late_members_are_named_in_ranges():
    def wait_alone(rank):
        if rank == 3:
            with raises("Timeout", "each of ranks 0-2, 4-19 has not arrived at call #1"):
                dist.barrier(timeout_ms=200)
        else:
            wait_until(dist.ProcessGroup("world").error, 30)

    dist.run_local(wait_alone, 20)
