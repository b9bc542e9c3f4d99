"""A new process takes a dead rank's place, and the survivors' loaded shards carry on."""

import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
from namespaces import (
    ADDRESSES,
    ip,
    move_to_a_new_host,
    move_to_the_host_of,
    plug_in,
    two_hosts,
)
from remote_ranks import Rank, group_of, join, me, on_both_backends, processes_of, state, total

import dist_c10d as dist

SIZE = 3
WEIGHT = torch.arange(12.0).view(SIZE, 4)
PRODUCT = (torch.ones(SIZE) @ WEIGHT).tolist()
BRIEF = timedelta(seconds=1)


class Row(torch.nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.row = WEIGHT[rank].clone()
        self.tp = dist.ProcessGroup("tp", rank=rank, size=SIZE)

    def forward(self):
        return dist.functional.reduce_from_group(self.row, self.tp)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for rank in range(SIZE):
        dist.jit.script(Row(rank)).save(folder / f"{rank}.pt")
    return folder


def start_up(backend, shards, options):
    join(backend, **options)
    dist.new_group(name="tp")
    me.model = dist.load(shards / f"{me.rank}.pt")


def serve():
    return me.model().tolist()


def rebuild(*names):
    for name in names:
        dist.ProcessGroup(name).rebuild()


def replace(ranks, number, env=None):
    ranks[number] = Rank(ranks[number].job, number, env)
    return ranks[number]


def rejoin(ranks, numbers, *how):
    calls = ranks.without(*numbers).start(rebuild, "world", "tp").blocked()
    calls += [ranks[number].start(start_up, *how) for number in numbers]
    calls.values()
    assert ranks.run(serve) == [PRODUCT] * SIZE
    assert ranks.run(total) == [111] * SIZE
    assert ranks.run(state) == [(None, [])] * SIZE


@on_both_backends
@pytest.mark.parametrize("store", ["in rank 0", "in a file"])
def test_each_rank_is_replaced_in_turn_and_then_two_at_once(backend, store, shards, tmp_path):
    options = {"init_method": f"file://{tmp_path}/store"} if store == "in a file" else {}
    with processes_of(SIZE) as ranks:
        ranks.run(start_up, backend, shards, options)
        for victims in [2], [0], [1], [0, 2]:
            calls = ranks.without(*victims).start(serve).blocked()
            for victim in victims:
                ranks[victim].kill()
                replace(ranks, victim)
            calls.fail_with("PeerLost")
            rejoin(ranks, victims, backend, shards, options)
        ranks[1:].run(dist.new_group, [1, 2], name="later")
        assert ranks[1:].run(total, "later") == [110, 110]


@pytest.mark.parametrize("victim", [0, 1])
def test_the_replacement_may_come_first_and_the_rank_may_have_left_cleanly(victim, shards):
    with processes_of(SIZE) as ranks:
        ranks.run(start_up, None, shards, {})
        ranks[victim].run(dist.destroy_process_group)
        early = replace(ranks, victim).start(start_up, None, shards, {})
        ranks.without(victim).run(rebuild, "world", "tp")
        early.value()
        assert ranks.run(serve) == [PRODUCT] * SIZE


def test_a_store_that_another_process_serves(shards):
    def serve_store():
        me.store = dist.TCPStore("127.0.0.1", int(os.environ["MASTER_PORT"]), -1, True)

    env = {"TORCHELASTIC_USE_AGENT_STORE": "True"}
    with processes_of(SIZE, env) as ranks:
        agent = Rank(ranks[0].job, SIZE)
        agent.run(serve_store)
        ranks.run(start_up, None, shards, {})
        ranks[0].kill()
        replace(ranks, 0, env)
        rejoin(ranks, [0], None, shards, {})


def test_only_the_groups_that_lost_a_member_need_rebuilding():
    def start_mesh():
        join(None)
        dist.new_mesh({"dp": 2, "tp": 2})

    with processes_of(4) as ranks:
        ranks.run(start_mesh)
        ranks[0].kill()
        calls = [
            replace(ranks, 0).start(start_mesh),
            ranks[1].start(rebuild, "world", "tp"),
            ranks[2].start(rebuild, "world", "dp"),
            ranks[3].start(rebuild, "world"),
        ]
        assert [call.value() for call in calls] == [None] * 4
        assert ranks.run(total, "tp") == [11, 11, 1100, 1100]
        assert ranks.run(total, "dp") == [101, 1010, 101, 1010]
        # Those that were never rebuilt have found the new store too.
        ranks[2:].run(lambda: dist.ProcessGroup("tp").split(0, 0, "part"))
        assert ranks[2:].run(total, "part") == [1100, 1100]


@pytest.mark.parametrize("victim", [0, 1])
def test_a_replacement_that_dies_while_it_waits_is_replaced(victim, shards):
    with processes_of(SIZE) as ranks:
        ranks.run(start_up, None, shards, {})
        ranks[victim].kill()
        calls = ranks.without(victim, 2).start(rebuild, "world", "tp")
        for _ in range(2):
            replace(ranks, victim).start(start_up, None, shards, {})
            calls.blocked(0.5)
            ranks[victim].kill()
        calls.append(replace(ranks, victim).start(start_up, None, shards, {}))
        calls.blocked(1)
        ranks[2].run(rebuild, "world", "tp")
        calls.values()
        assert ranks.run(serve) == [PRODUCT] * SIZE


def test_a_replacement_that_is_found_dead_is_named_and_the_next_one_joins(shards):
    with processes_of(SIZE) as ranks:
        ranks.run(start_up, None, shards, {})
        ranks[1].kill()
        calls = ranks[:1].start(rebuild, "world")
        replace(ranks, 1).start(start_up, None, shards, {})
        calls.blocked(1)
        ranks[1].kill()
        calls.append(ranks[2].start(rebuild, "world"))
        calls.fail_with("PeerLost", ranks[1].label)
        replace(ranks, 1)
        rejoin(ranks, [1], None, shards, {})


def test_a_death_between_two_rebuilds_strands_nobody():
    with group_of(3, None) as ranks:
        ranks[1:].run(dist.new_group, [1, 2], name="first")
        ranks[:2].run(dist.new_group, [0, 1], name="second")
        ranks[2].kill()
        calls = [
            ranks[0].start(rebuild, "world", "second"),
            ranks[1].start(rebuild, "world", "first", "second"),
        ]
        replace(ranks, 2).run(join, None)
        ranks[2].kill()
        calls[1].fail_with("PeerLost", ranks[2].label)
        again = ranks[1].start(rebuild, "world", "first", "second")
        calls[0].fail_with("PeerLost", ranks[2].label)
        calls = [again, ranks[0].start(rebuild, "world", "second")]
        replace(ranks, 2).run(join, None)
        ranks[2].run(dist.new_group, [1, 2], name="first")
        assert [call.value() for call in calls] == [None, None]
        assert ranks[1:].run(total, "first") == [110, 110]
        assert ranks[:2].run(total, "second") == [11, 11]


def test_with_no_replacement_the_dead_rank_is_named_and_shrink_still_works():
    with group_of(3, None, timeout=3 * BRIEF) as ranks:
        ranks[2].kill()
        calls = ranks[:2].start(rebuild, "world")
        calls.fail_with("PeerLost", ranks[2].label, "was not replaced")
        ranks[:2].run(lambda: dist.ProcessGroup("world").shrink())
        assert ranks[:2].run(total) == [11, 11]


def test_a_subgroup_waits_for_no_replacement_until_the_default_group_has_one():
    with group_of(2, None) as ranks:
        ranks.run(dist.new_group, name="tp")
        ranks[1].kill()
        call = ranks[0].start(rebuild, "tp")
        call.fail_with("PeerLost", ranks[1].label, "rebuild the default group first")


def test_abort_ends_the_wait_for_a_replacement():
    def rebuild_impatiently():
        threading.Timer(0.5, dist.ProcessGroup("world").abort).start()
        rebuild("world")

    with group_of(2, None) as ranks:
        ranks[0].kill()
        ranks[1].start(rebuild_impatiently).fail_with("Aborted", ranks[1].label)
        call = ranks[1].start(rebuild, "world")
        replace(ranks, 0).run(join, None)
        call.value()
        assert ranks.run(total) == [11, 11]


def test_a_replacement_for_a_living_rank_is_refused():
    with group_of(3, None) as ranks:
        twin = Rank(ranks[0].job, 1)
        calls = ranks[:2].start(rebuild, "world")
        calls.append(twin.start(join, None))
        calls.fail_with("StoreError", "two processes claim one rank", f"pid {twin.pid}")
        ranks.run(rebuild, "world")
        assert ranks.run(total) == [111] * 3


def test_a_stopped_rank_is_replaced_and_cannot_disturb_its_successor(shards):
    with processes_of(SIZE) as ranks:
        ranks.run(start_up, None, shards, {})
        stopped = ranks[2]
        stopped.stop()
        ranks[:2].start(total, timeout_ms=200).fail_with("Timeout", stopped.label)
        replace(ranks, 2)
        rejoin(ranks, [2], None, shards, {})
        stopped.signal(signal.SIGCONT)
        stopped.start(serve).fail_with("PeerLost")
        assert ranks.run(serve) == [PRODUCT] * SIZE


def test_on_two_hosts_the_master_is_replaced_and_then_a_whole_host(shards):
    def replace_on_a_host(number, move, *where):
        env = dict.fromkeys(["GLOO_SOCKET_IFNAME", "LOCAL_WORLD_SIZE"])
        replace(ranks, number, env | {"MASTER_ADDR": ADDRESSES[0]}).run(move, *where)

    with two_hosts() as ranks:
        ranks.run(start_up, None, shards, {})
        calls = ranks[1:].start(serve).blocked()
        ranks[0].kill()
        calls.fail_with("PeerLost", ranks[0].label)
        replace_on_a_host(0, move_to_the_host_of, ranks[1].pid)
        rejoin(ranks, [0], None, shards, {})

        # It vanishes without a word, and its successor has another address.
        ranks[0].run(ip, "link delete wire")
        ranks[2].kill()
        replace_on_a_host(2, move_to_a_new_host)
        ranks[0].run(ip, f"link add name wire type veth peer name wire netns {ranks[2].pid}")
        ranks[0].run(plug_in, ADDRESSES[0])
        ranks[2].run(plug_in, "192.0.2.3")
        rejoin(ranks, [2], None, shards, {})
