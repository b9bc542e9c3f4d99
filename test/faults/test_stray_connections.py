"""Garbage and idle connections, as from a port scanner or a health check, do a job no harm.

Only sockets that the test's own ranks listen on are visited.
"""

import contextlib
import ipaddress
import random
import socket

import proc_files
import pytest
from remote_ranks import group_of, join, on_both_backends, processes_of, state, total

import dist_c10d as dist
from support.board import wait_until

pytestmark = on_both_backends

GARBAGE = [
    b"",
    b"\0",
    b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    b"\0" * 4096,
    b"\xff" * 4096,
    *(random.Random(size).randbytes(size) for size in (7, 64, 100_000)),
]


def listeners(ranks):
    return set().union(*(proc_files.listeners(rank.pid) for rank in ranks))


def is_local(listener):
    family, _, address = listener
    return family == socket.AF_UNIX or ipaddress.ip_address(address[0]).is_loopback


@contextlib.contextmanager
def visiting(targets):
    """Sends each piece of garbage twice, hanging up once, and keeps the rest open meanwhile."""
    assert targets
    assert all(map(is_local, targets)), f"a job on one host listens on {targets}"
    with contextlib.ExitStack() as open_connections:
        for family, kind, address in targets:
            for garbage in GARBAGE:
                for hang_up in False, True:
                    connection = open_connections.enter_context(socket.socket(family, kind))
                    connection.settimeout(0.2)
                    # The job is free to turn a stranger away, or to ignore it.
                    with contextlib.suppress(ConnectionError, TimeoutError, BlockingIOError):
                        connection.connect(address)
                        connection.sendall(garbage)
                    if hang_up:
                        connection.close()
        yield


def test_a_running_job(backend):
    if "+" in backend:
        pytest.skip("its listeners are in namespaces, which this process cannot reach")
    with group_of(3, backend) as ranks, visiting(listeners(ranks)):
        assert ranks.run(total, count=100_000) == [111] * 3
        ranks.run(dist.new_group, name="later")
        assert ranks.run(total, "later") == [111] * 3
        assert ranks.run(state) == [(None, [])] * 3


def test_a_job_in_rendezvous(backend):
    with processes_of(3) as ranks:
        early = ranks[:2].start(join, backend)
        wait_until(lambda: listeners(ranks), 30, "the store to listen")
        early.blocked(0.1)
        with visiting(listeners(ranks)):
            ranks[2].run(join, backend)
            early.values()
            assert ranks.run(total) == [111] * 3


def test_a_group_that_waits_for_its_last_member(backend):
    with group_of(3, backend) as ranks:
        before = listeners(ranks)
        early = ranks[:2].start(dist.new_group, name="tp")
        wait_until(lambda: listeners(ranks) - before, 30, "the new group to listen")
        early.blocked(0.1)
        with visiting(listeners(ranks) - before):
            ranks[2].run(dist.new_group, name="tp")
            early.values()
            assert ranks.run(total, "tp") == [111] * 3
        assert ranks.run(total, "tp") == [111] * 3
