"""UCX is set up as the job needs it, except where the site has chosen otherwise."""

import os
import re
import subprocess
import sys
import time

import pytest
import torch
from remote_ranks import join, me, processes_of, state, total

import dist_c10d as dist
from support.processes import preloading

pytestmark = pytest.mark.skipif("ucx" not in dist.available_backends(), reason="needs UCX")

OURS = {
    "LOG_LEVEL": "fatal",
    "NET_DEVICES": "lo",
    "TLS": "tcp,ib",
    "KEEPALIVE_INTERVAL": "inf",
    "TCP_KEEPIDLE": "inf",
    "TCP_CONN_NB": "y",
    "TCP_TX_SEG_SIZE": "260k",
    "TCP_RX_SEG_SIZE": "260k",
}


def settings(folder=None, **env):
    """By name, what `dist-c10d info` says of each setting."""
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"} | env
    report = subprocess.check_output(
        ["dist-c10d", "info"], env=env, cwd=folder, text=True, timeout=60
    )
    return dict(re.findall(r"^  UCX_(\w+)(?:=| is left to )(.*)", report, re.MULTILINE))


def test_what_the_library_chooses():
    chosen = settings()
    assert chosen.pop("TCP_MAX_IOV", "0") == "0"
    assert chosen == OURS


# Lets only the start of a large sendmsg out, and fails the next. UCX calls it for zero-copy sends.
BREAK_A_SEND = """
#define _GNU_SOURCE
#include <errno.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
ssize_t sendmsg(int socket, const struct msghdr* whole, int flags) {
  static int broken = -1;
  struct msghdr part = *whole;
  if (socket == broken) return errno = ECONNRESET, -1;
  if (broken < 0 && part.msg_iovlen > 1 && part.msg_iov[part.msg_iovlen - 1].iov_len > 10000)
    broken = socket, part.msg_iovlen = 1;
  return syscall(SYS_sendmsg, socket, &part, flags);
}
"""
SEND_A_LOT = """
import torch, dist_c10d as dist
dist.run_local(lambda rank: [dist.send, dist.recv][rank](torch.ones(1 << 20), 1 - rank), 2, "ucx")
"""


def test_zero_copy_is_off_just_where_a_broken_send_would_end_the_process(tmp_path):
    compile_shim = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "shim.so"]
    subprocess.run(compile_shim, input=BREAK_A_SEND, text=True, check=True, timeout=60)

    def run(**env):
        env |= os.environ | preloading(tmp_path / "shim.so") | {"UCX_HANDLE_ERRORS": "none"}
        command = [sys.executable, "-c", SEND_A_LOT]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)

    if "TCP_MAX_IOV" in settings():
        assert run().returncode == 0
        assert "comp->count > 0" in run(UCX_TCP_MAX_IOV="6").stderr
    else:
        assert "[dist_c10d:PeerLost]" in run().stderr


def test_every_variable_of_the_sites_wins():
    chosen = settings(**{f"UCX_{name}": value for name, value in OURS.items()}, UCX_MAX_IOV="4")
    assert set(chosen.values()) == {"the environment"}


@pytest.mark.parametrize("found_by", ["UCX_CONFIG_DIR", "HOME", "the working folder"])
def test_ucx_conf_wins(found_by, tmp_path):
    file = tmp_path / "ucx.conf"
    file.write_bytes(b"# UCX_NET_DEVICES=all\r\n  UCX_TLS = all\r\nUCX_RX_SEG_SIZE=16k\r\n")
    is_here = found_by == "the working folder"
    chosen = settings(tmp_path) if is_here else settings(**{found_by: str(tmp_path)})
    left = dict.fromkeys(
        ["TLS", "TCP_TX_SEG_SIZE", "TCP_RX_SEG_SIZE"], "./ucx.conf" if is_here else str(file)
    )
    assert chosen.items() >= (OURS | left).items()


def connections_with_keepalive(rank):
    """Those of all that are kept alive, less the link between the two ranks."""
    table = rank.run(subprocess.check_output, ["ss", "-tnoH", "state", "established"], text=True)
    return table.count("keepalive") - 1


@pytest.mark.parametrize("site", ["", "UCX_TCP_KEEPIDLE=100s\nUCX_KEEPALIVE_INTERVAL=20s\n"])
def test_tcps_keepalive_is_off_unless_the_site_wants_it(site, tmp_path):
    (tmp_path / "ucx.conf").write_text(site)
    with processes_of(2, {"UCX_CONFIG_DIR": tmp_path}, placement=[0, 1]) as ranks:
        ranks.run(join, "ucx", init_method=f"file://{tmp_path}/store")
        assert ranks.run(total) == [11, 11]
        time.sleep(0.5)  # Until all is acknowledged, ss shows another timer.
        assert (connections_with_keepalive(ranks[0]) > 0) == bool(site)


def test_the_devices_in_ucx_conf_are_the_ones_used(tmp_path):
    (tmp_path / "ucx.conf").write_text("UCX_NET_DEVICES=absent\n")
    with processes_of(2, {"UCX_CONFIG_DIR": tmp_path}, placement=[0, 1]) as ranks:
        ranks.start(join, "ucx").fail_with("Unavailable", "No such device")


def test_active_rdma_ports_are_asked_for_whichever_interface_has_the_store(tmp_path):
    def join_and_log():
        with open(tmp_path / f"log{me.rank}", "w") as log:
            os.dup2(log.fileno(), 1)
        join("ucx")

    with processes_of(2, {"UCX_LOG_LEVEL": "warn"}, placement=[0, 1]) as ranks:
        ranks[0].job.hosts[0].run(
            f"""mkdir {tmp_path}/net && cp -a /sys/class/net/. {tmp_path}/net
            mount -t tmpfs tmpfs /sys/class && cp -a {tmp_path}/net /sys/class
            cd /sys/class && mkdir -p infiniband/mlx5_7/ports/1 infiniband/mlx5_7/ports/2
            echo '4: ACTIVE' >infiniband/mlx5_7/ports/1/state
            echo '1: DOWN' >infiniband/mlx5_7/ports/2/state"""
        )
        ranks.run(join_and_log)
        assert ranks.run(total) == [11, 11]
    # There is no such hardware, so UCX says that it cannot give what it was asked for.
    log = (tmp_path / "log0").read_text()
    assert "'mlx5_7:1' is not available" in log and "mlx5_7:2" not in log


@pytest.mark.parametrize(
    ("seconds", "cut_at"),
    [
        (1.5, "the host"),
        *(
            pytest.param(45, place, marks=pytest.mark.on_request)
            for place in ("the host", "the switch")
        ),
    ],
)
@pytest.mark.deadline(300)
def test_an_outage_that_is_shorter_than_the_timeout_is_survived(seconds, cut_at):
    def swap_with_a_new_peer():
        # In the trial exchange, ranks 0 and 2 have not met, nor have 1 and 3.
        heard = torch.empty(1)
        dist.send_recv(torch.tensor([float(me.rank)]), me.rank ^ 2, heard, me.rank ^ 2, "new")
        return heard.item()

    def work():
        summing = dist.all_reduce(x := torch.full([1 << 20], 10**me.rank), async_op=True)
        heard = swap_with_a_new_peer()
        summing.wait()
        return heard, x.unique().tolist()

    with processes_of(4, placement=[0, 1, 2, 3]) as ranks:

        def set_link(way):
            place = ranks[0].job.hosts[2] if cut_at == "the host" else ranks[0].job.cluster.switch
            place.run(f"ip link set {'wire' if cut_at == 'the host' else 'port2'} {way}")

        ranks.run(join, "ucx")
        for name in "idle", "new":
            ranks.run(dist.new_group, name=name)
        assert ranks.run(total) == ranks.run(total, "idle") == [1111] * 4
        set_link("down")
        calls = ranks.start(work).blocked(seconds)
        set_link("up")
        assert calls.values(within=120) == [(rank ^ 2, [1111]) for rank in range(4)]
        assert ranks.run(total, "idle") == [1111] * 4
        assert ranks.run(state) == [(None, [])] * 4


def test_a_first_message_to_a_member_that_has_left_is_not_taken_for_an_outage():
    with processes_of(4, placement=[0, 1, 2, 3]) as ranks:
        ranks.run(join, "ucx")
        ranks[2].run(dist.destroy_process_group)
        ranks[0].start(dist.send, torch.ones(1), 2).fail_with("PeerLost", ranks[2].label, "shut")
