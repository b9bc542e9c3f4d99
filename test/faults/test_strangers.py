"""Strangers neither join a job that the test has started, nor keep its real members out."""

import contextlib
import fcntl
import os
import random
import select
import signal
import socket
import struct
import time

import proc_files
import pytest
import torch
from namespaces import ADDRESSES, move_to_the_host_of, two_hosts
from remote_ranks import Rank, group_of, join, me, processes_of, total

import dist_c10d as dist
from support.board import wait_until

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to become another user")


def sum_with(value):
    return dist.functional.all_reduce(torch.tensor(value)).item()


def assert_holds_no_segment(rank):
    assert not any("dist_c10d" in name for name, _ in proc_files.shared_mappings(rank.pid))
    assert not any("memfd" in target for target in proc_files.descriptors(rank.pid))


@needs_root
@pytest.mark.parametrize("home", ["usable", "missing"])
def test_another_user_that_comes_first_as_rank_1_is_refused(home, tmp_path):
    env = {"DIST_C10D_KEY": None, "HOME": tmp_path if home == "usable" else tmp_path / "missing"}
    with processes_of(2, env) as ranks:
        stranger = Rank(ranks[0].job, 1, env)
        stranger.run(os.setuid, NOBODY)
        first = ranks[0].start(join, None)
        stranger.start(lambda: (join(None), sum_with(100))).fail_with(
            "StoreError", "another user", "DIST_C10D_KEY"
        )
        assert_holds_no_segment(stranger)
        ranks[1].run(join, None)
        first.value()
        assert ranks.run(lambda: sum_with(me.rank + 1)) == [3, 3]


def what_listeners_say(listeners):
    """Connects to each, says nothing, and keeps the connections open."""
    me.visits = [socket.socket(family, kind) for family, kind, _ in listeners]
    for visit, (*_, address) in zip(me.visits, listeners, strict=True):
        visit.connect(address)
    time.sleep(0.5)
    readable, _, _ = select.select(me.visits, [], [], 0)
    return b"".join(visit.recv(4096) for visit in readable)


@needs_root
def test_no_listener_tells_another_user_anything_or_is_held_up_by_its_silence(tmp_path):
    with processes_of(2, {"DIST_C10D_KEY": None, "HOME": tmp_path}) as ranks:
        owner, stranger = Rank(ranks[0].job, 1), Rank(ranks[0].job, 1)
        stranger.run(os.setuid, NOBODY)
        first = ranks[0].start(join, None)
        # The store, the listener for links, and the one that hands the user the secret.
        wait_until(lambda: len(proc_files.listeners(ranks[0].pid)) == 3, 30, "rank 0 to listen")
        listeners = list(proc_files.listeners(ranks[0].pid))
        assert len(owner.run(what_listeners_say, listeners)) == 32
        assert stranger.run(what_listeners_say, listeners * 100) == b""
        ranks[1].run(join, None)
        first.value()
        assert ranks.run(total) == [11, 11]
        assert stranger.run(what_listeners_say, list(proc_files.listeners(ranks[0].pid))) == b""


@pytest.mark.parametrize("who", ["a wrong key", pytest.param("another user", marks=needs_root)])
def test_a_stranger_on_another_host_is_refused(who, tmp_path):
    with two_hosts(DIST_C10D_KEY=None, HOME=tmp_path) as ranks:
        (tmp_path / "elsewhere").mkdir()
        env = {"DIST_C10D_KEY": "guess" if who == "a wrong key" else None}
        env |= {"HOME": tmp_path / "elsewhere", "MASTER_ADDR": ADDRESSES[0]}
        stranger = Rank(ranks[0].job, 2, env)
        stranger.run(move_to_the_host_of, ranks[2].pid)
        if who == "another user":
            stranger.run(os.setuid, NOBODY)
        waiting = ranks[:2].start(join, None)
        stranger.start(join, None).fail_with("StoreError", "does not share this process's key")
        assert_holds_no_segment(stranger)
        store = [at for at in proc_files.listeners(ranks[0].pid) if at[0] == socket.AF_INET]
        assert stranger.run(what_listeners_say, store * 50) == b""
        ranks[2].run(join, None)
        waiting.values()
        assert ranks.run(total) == [111] * 3


def test_a_stranger_that_poses_as_rank_0_gets_no_member_and_keeps_none_out(tmp_path):
    url = f"file://{tmp_path}/store"
    with processes_of(3) as ranks:
        stranger = Rank(ranks[0].job, 0, {"DIST_C10D_KEY": "guess"})
        posing = stranger.start(join, None, init_method=url)
        # For longer than a member gives its own rank 0 to appear.
        waiting = ranks[:2].start(join, None, init_method=url).blocked(3)
        ranks[2].run(join, None, init_method=url)
        waiting.values()
        assert ranks.run(total) == [111] * 3
        assert posing.is_running()


def values_ever_set(path):
    """A store file is a log, so it has all that somebody who watched the store would have seen."""
    with open(path, "rb") as log:
        fcntl.flock(log, fcntl.LOCK_SH)
        parts = []
        while length := log.read(4):
            parts.append(log.read(*struct.unpack("=I", length)))
    pairs = zip(parts[::2], parts[1::2], strict=True)
    return [(key[1:].decode(), value) for key, value in pairs if key.startswith(b"/")]


@pytest.mark.parametrize("written", ["replayed", "replayed into the new meeting", "junk", "zeros"])
def test_what_a_stranger_writes_into_the_store_admits_nobody_and_stops_nothing(written, tmp_path):
    def meeting_of(values):
        return next(key for key, _ in values if key.endswith("/arrivals")).rpartition("/")[0]

    with group_of(3, "shm", init_method=f"file://{tmp_path}/earlier"):
        earlier = values_ever_set(tmp_path / "earlier")

    path = tmp_path / "store"
    with processes_of(3) as ranks:
        waiting = ranks[:2].start(join, "shm", init_method=f"file://{path}")
        wait_until(lambda: path.exists() and b"/1" in path.read_bytes(), 30, "rank 1's entry")
        waiting.blocked(0.1)
        old, new = meeting_of(earlier), meeting_of(values_ever_set(path))
        store = torch.distributed.FileStore(str(path))
        for key, value in earlier:
            forged = {"junk": random.Random(0).randbytes(len(value)), "zeros": b"0"}
            store.set(
                key if written == "replayed" else key.replace(old, new), forged.get(written, value)
            )
        waiting.blocked(0.2)
        ranks[2].run(join, "shm", init_method=f"file://{path}")
        waiting.values()
        assert ranks.run(total) == [111] * 3


def test_a_forged_list_of_failed_ranks_excludes_nobody(tmp_path):
    path = tmp_path / "store"
    with group_of(3, "shm", init_method=f"file://{path}") as ranks:
        ranks[2].kill()
        ranks[:2].start(total).fail_with("PeerLost")
        first = ranks[0].start(lambda: dist.ProcessGroup("world").shrink())
        wait_until(lambda: b"invitation" in path.read_bytes().partition(b"failed in")[2], 30)
        key, value = [pair for pair in values_ever_set(path) if "failed in" in pair[0]][-1]
        assert value.endswith(struct.pack("<q", 2))
        torch.distributed.FileStore(str(path)).set(key, value[:-8] + struct.pack("<q", 1))
        ranks[1].run(lambda: dist.ProcessGroup("world").shrink())
        first.value()
        assert ranks[:2].run(total) == [11, 11]


def tcp_listeners(ranks):
    found = set().union(*(proc_files.listeners(rank.pid) for rank in ranks))
    return {address for family, _, address in found if family == socket.AF_INET}


def take_places_at_gloos_listeners(ranks, calls, known, stack):
    """Lets the ranks run in short steps, and names each counter to their first new listeners."""
    visits = []
    while len(visits) < 4 and any(call.is_running() for call in calls):
        for rank in ranks:
            rank.signal(signal.SIGSTOP)
        for address in tcp_listeners(ranks) - known:
            known.add(address)
            for counter in 0, 1:
                visits.append(stack.enter_context(socket.create_connection(address)))
                visits[-1].sendall(struct.pack("=q", counter))
        for rank in ranks:
            rank.signal(signal.SIGCONT)
        time.sleep(0.0001)
    return visits


def test_a_stranger_that_takes_a_members_place_at_gloos_listener_gets_no_tensor():
    def all_that_came(visit):
        visit.setblocking(False)
        with contextlib.suppress(BlockingIOError, ConnectionError):
            return visit.recv(1 << 20)
        return b""

    with group_of(2, "shm") as ranks:
        for _ in range(50):
            with contextlib.ExitStack() as stack:
                known = tcp_listeners(ranks)
                calls = ranks.start(dist.new_group, backend="gloo", name="tp")
                visits = take_places_at_gloos_listeners(ranks, calls, known, stack)
                calls.values()
                assert ranks.run(total, "tp", count=1000) == [11, 11]
                heard = b"".join(map(all_that_came, visits))
            ranks.run(dist.destroy_process_group, "tp")
            # Gloo announces transfers in records of 48 bytes, and sends none that is not asked for.
            assert len(heard) <= 2 * 48
            if heard:
                return
    pytest.fail("the stranger never came before the member")
