"""dist-c10d status, on jobs that the tests start. Each names its processes, or has its own host."""

import os
import re
import signal
import socket
import subprocess
from datetime import timedelta

import proc_files
import pytest
import torch
from namespaces import two_hosts
from remote_ranks import group_of, join, me, on_both_backends, processes_of, state, total

import dist_c10d as dist
from support.board import wait_until

SECONDS = re.compile(r"(\d+\.\d) s")


def run_status(*pids):
    command = ["dist-c10d", "status", *map(str, pids)]
    return subprocess.run(command, capture_output=True, text=True, timeout=30)


def groups_in(output):
    """By group name, its lines without their processes and times."""
    blocks = re.sub(r" \(pid \d+ on \S+\)", "", SECONDS.sub("T", output)).split("\n\n")
    groups = {block.split('"')[1]: block.splitlines()[1:] for block in blocks}
    assert len(groups) == len(blocks), output
    return {name: [line.strip() for line in lines] for name, lines in groups.items()}


def status_of(ranks):
    return groups_in(run_status(*(rank.pid for rank in ranks)).stdout)


@on_both_backends
def test_it_shows_who_is_waited_for_and_for_how_long(backend):
    if "+" in backend:
        pytest.skip("the command runs outside the ranks' namespaces; another test has two hosts")
    with group_of(3, backend) as ranks:
        ranks[1:].run(dist.new_group, [1, 2], name="pair")
        ranks.run(dist.barrier)
        calls = ranks[:2].start(total).blocked(1)
        output = run_status(*(rank.pid for rank in ranks)).stdout
        assert output.startswith(f'"world" on {backend}\n  {ranks[0].label}')
        assert groups_in(output) == {
            "world": [
                "rank 0: in all_reduce #2 for T, waiting for rank 2",
                "rank 1: in all_reduce #2 for T, waiting for rank 2",
                "rank 2: finished barrier #1 T ago",
            ],
            "pair": ["rank 1: has made no call", "rank 2: has made no call"],
        }
        assert ranks[2].run(total) == 111
        for shown, call in zip(SECONDS.findall(output), calls, strict=False):
            assert call.value() == 111
            assert 0.5 <= float(shown) <= call.outcome().seconds + 0.05


def test_it_shows_messages_beside_collectives():
    def post():
        me.work = dist.irecv(torch.empty(1))

    with group_of(3, "shm") as ranks:
        ranks[0].run(post)
        ranks[:1].start(total).blocked()
        ranks[1:2].start(lambda: dist.recv(torch.empty(1), 2)).blocked(0.2)
        assert status_of(ranks[2:])["world"] == [
            "rank 0: in all_reduce #1 for T, waiting for ranks 1, 2; "
            "in irecv for T, waiting for any rank",
            "rank 1: in recv for T, waiting for rank 2",
            "rank 2: has made no call",
        ]


def test_a_stopped_rank_is_shown_and_comes_to_no_harm():
    with group_of(2, "shm") as ranks:
        ranks[1].stop()
        calls = ranks[:1].start(total).blocked(0.2)
        result = run_status(*(rank.pid for rank in ranks))
        assert groups_in(result.stdout)["world"] == [
            "rank 0: in all_reduce #1 for T, waiting for rank 1",
            "rank 1: does not answer",
        ]
        assert f"process {ranks[1].pid} does not answer" in result.stderr
        ranks[1].signal(signal.SIGCONT)
        assert [ranks[1].run(total), *calls.values()] == [11, 11]
        assert ranks.run(state) == [(None, [])] * 2


def test_it_shows_a_failure_and_the_wait_for_a_replacement():
    with group_of(3, "shm") as ranks:
        calls = ranks[:2].start(total).blocked()
        ranks[2].kill()
        calls.fail_with("PeerLost")
        ranks[1:2].start(lambda: dist.ProcessGroup("world").rebuild()).blocked(0.3)
        assert status_of(ranks[:1])["world"] == [
            "failed: [dist_c10d:PeerLost] rank 2 exited",
            "rank 0: failed all_reduce #1 T ago",
            "rank 1: is reconnecting",
            "rank 2: exited",
        ]


def test_it_finds_the_hosts_processes_and_asks_other_hosts_through_them():
    with two_hosts() as ranks:
        assert "no process with a live group" in ranks[2].run(run_status).stderr
        ranks.run(join, None)
        ranks[:2].run(dist.new_group, [0, 1], name="elsewhere")
        ranks[:1].start(total).blocked(0.2)
        assert groups_in(ranks[2].run(run_status).stdout) == {
            "world": [
                "rank 0: in all_reduce #1 for T, waiting for ranks 1, 2",
                "rank 1: has made no call",
                "rank 2: has made no call",
            ]
        }


def test_a_name_with_a_newline_or_an_escape_stays_on_its_line():
    name = "a\nb\x1b[2J"
    with group_of(2, "shm") as ranks:
        ranks.run(dist.new_group, name=name)
        ranks[0].start(total, name, timeout_ms=100).fail_with("Timeout", '"a\\u000ab\\u001b[2J"')
        output = run_status(ranks[0].pid).stdout
        assert '"a\\u000ab\\u001b[2J" on shm\n' in output and "\x1b" not in output


def test_members_that_nobody_watches_are_marked():
    with processes_of(2) as ranks:
        ranks[0].run(join, "null", timeout=timedelta(seconds=5))
        assert status_of(ranks[:1])["world"] == [
            "rank 0: has made no call",
            "rank 1: is not watched",
        ]


def test_it_needs_no_port_and_its_socket_ends_with_the_last_group(tmp_path):
    with group_of(1, "shm", init_method=f"file://{tmp_path}/store") as (rank,):
        assert [family for family, *_ in proc_files.listeners(rank.pid)] == [socket.AF_UNIX]
        rank.run(dist.destroy_process_group)
        wait_until(lambda: not proc_files.listeners(rank.pid), 10, "the socket to close")
        result = run_status(rank.pid)
        assert (result.returncode, result.stdout) == (1, "")
        assert f"no process {rank.pid} with a live group" in result.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be two users")
def test_another_user_is_told_nothing(tmp_path):
    def ask(address, user):
        os.seteuid(user)
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(address)
            return connection.recv(4096)

    with processes_of(2, {"WORLD_SIZE": 1}) as (rank, visitor):
        rank.run(join, "shm", init_method=f"file://{tmp_path}/store")
        ((*_, address),) = proc_files.listeners(rank.pid)
        assert b'"world"' in visitor.run(ask, address, 0)
        assert visitor.run(ask, address, 65534) == b""
