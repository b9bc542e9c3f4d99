"""When UCX is chosen, and what it may touch."""

import contextlib
import os
import socket
import subprocess
import sys
import time

import proc_files
import pytest
import torch
from remote_ranks import in_child, join, me, processes_of, total

import dist_c10d as dist
from support import hosts

pytestmark = pytest.mark.skipif("ucx" not in dist.available_backends(), reason="needs UCX")


def on_two_hosts(env=None):
    return processes_of(3, env, placement=[0, 0, 1])


@pytest.mark.parametrize(
    ("of_rank_1", "network"),
    [({}, "ucx"), ({"DIST_C10D_NETWORK": " Gloo"}, "gloo"), ({"UCX_NET_DEVICES": "no"}, "gloo")],
    ids=["by default", "unless told not to", "unless it cannot start"],
)
def test_auto_takes_ucx(of_rank_1, network):
    with on_two_hosts(lambda rank: of_rank_1 if rank == 1 else {}) as ranks:
        ranks.run(join, None)
        assert ranks.run(dist.get_backend) == [f"cpu:shm+{network},cuda:nccl"] * 3
        assert ranks.run(total) == [111] * 3


def test_a_failed_trial_makes_auto_take_gloo_and_say_why_unless_ucx_is_forced(tmp_path):
    def join_and_log():
        with open(tmp_path / f"errors{me.rank}", "w") as errors:
            os.dup2(errors.fileno(), 2)
        join(None)

    with on_two_hosts({"UCX_NET_DEVICES": "lo"}) as ranks:
        ranks.run(join_and_log)
        assert ranks.run(dist.get_backend) == ["cpu:shm+gloo,cuda:nccl"] * 3
        assert ranks.run(total) == [111] * 3
        assert "a trial exchange" in (tmp_path / "errors0").read_text()

        ranks.run(os.putenv, "DIST_C10D_NETWORK", "ucx")
        ranks.start(dist.new_group).fail_with("Unavailable", "trial exchange", "DIST_C10D_NETWORK")


def test_two_members_get_the_same_bits_whether_or_not_each_reduces_half():
    def is_right(count):
        terms = torch.randn(2, count, generator=torch.Generator().manual_seed(count))
        x = terms[me.rank].clone()
        dist.all_reduce(x)
        return torch.equal(x, terms[0] + terms[1])

    with processes_of(2, placement=[0, 1]) as ranks:
        ranks.run(join, "ucx")
        for count in ((1 << 18) - 1, 1 << 18, (1 << 18) + 1, 3_000_001):
            assert ranks.run(is_right, count) == [True] * 2


def test_it_listens_only_on_the_jobs_interface():
    with on_two_hosts() as ranks:
        ranks[0].job.hosts[1].run(
            """ip link add name other up type veth peer name end
            ip link set end up
            ip address add 198.51.100.1/24 dev other"""
        )
        ranks.run(join, "ucx")
        assert ranks.run(total) == [111] * 3
        listeners = proc_files.listeners(ranks[2].pid)
        assert {at[0] for family, _, at in listeners if family != socket.AF_UNIX} == {
            hosts.address_of(1)
        }


def test_it_leaves_signal_handlers_as_they_were():
    program = """
import ctypes, faulthandler, signal, torch, dist_c10d as dist

def handlers():
    actions = {number: (ctypes.c_void_p * 32)() for number in signal.valid_signals()}
    for number, action in actions.items():
        ctypes.CDLL(None).sigaction(int(number), None, action)
    return {number: action[0] for number, action in actions.items()}

def is_loaded():
    return "libucs" in open("/proc/self/maps").read()

faulthandler.enable()
before = handlers()
assert not is_loaded()
dist.run_local(lambda _: dist.all_reduce(torch.ones(1)), 2, "ucx")
assert is_loaded() and handlers() == before
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=100)


@pytest.mark.parametrize(
    ("setting", "verdict"),
    [("", "ucx, if"), ("GLOO", 'gloo; not ucx, since DIST_C10D_NETWORK is "GLOO"'), ("x", "none")],
)
def test_info_says_which_network_and_why(setting, verdict):
    env = os.environ | {"DIST_C10D_NETWORK": setting}
    report = subprocess.check_output(["dist-c10d", "info"], env=env, text=True, timeout=60)
    assert f"auto, between hosts: {verdict}" in report


def test_a_forked_child_is_refused_it_and_auto_takes_gloo(tmp_path):
    def own_job(backend):
        join(backend, init_method=f"file://{tmp_path}/{backend}")
        return dist.get_backend(), total()

    with on_two_hosts() as ranks:
        ranks.run(join, "ucx")
        for refusal in ranks.run(lambda: in_child(lambda: own_job("ucx"))):
            assert "[dist_c10d:Unavailable]" in refusal
            assert "forked child" in refusal
        results = ranks.run(lambda: in_child(lambda: own_job("auto")))
        assert results == [("cpu:shm+gloo,cuda:nccl", 111)] * 3
        assert ranks.run(total) == [111] * 3


def test_groups_that_are_aborted_while_their_members_connect_end_no_process():
    def abort_at_first_contact(delay):
        group = dist.new_group(backend="ucx", name="brief")
        # In the trial exchange, ranks 0 and 2 have not met, nor have 1 and 3.
        peer, x = me.rank ^ 2, torch.ones(1 << 20)
        with contextlib.suppress(RuntimeError):
            (dist.isend if me.rank < peer else dist.irecv)(x, peer, group)
        time.sleep(delay)
        group.abort()
        group.shutdown()

    with processes_of(4) as ranks:
        ranks.run(join, "shm")
        for step in range(60):
            ranks.run(abort_at_first_contact, step * 1e-4)
        assert ranks.run(total) == [1111] * 4
