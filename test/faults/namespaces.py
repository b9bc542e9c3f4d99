"""Hosts made of namespaces that end with the ranks: 0 and 1 on one, 2 on the other."""

import contextlib
import ctypes
import functools
import os
import socket
import subprocess

import pytest
from remote_ranks import processes_of

CLONE_NEWNS = 0x20000
CLONE_NEWUTS = 0x4000000
CLONE_NEWNET = 0x40000000
ADDRESSES = ["192.0.2.1", "192.0.2.2"]


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


def libc(function, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), function)(*arguments) != 0:
        raise OSError(ctypes.get_errno(), f"{function}: {os.strerror(ctypes.get_errno())}")


def move_to_a_new_host():
    libc("unshare", CLONE_NEWNET)
    ip("link set lo up")


def move_to_the_host_of(pid):
    with open(f"/proc/{pid}/ns/net") as namespace:
        libc("setns", namespace.fileno(), CLONE_NEWNET)


def plug_in(address):
    ip(f"address add {address}/24 dev wire")
    ip("link set wire up")


def connect_hosts(ranks):
    ranks.without(1).run(move_to_a_new_host)
    ranks[1].run(move_to_the_host_of, ranks[0].pid)
    ranks[0].run(ip, f"link add name wire type veth peer name wire netns {ranks[2].pid}")
    for rank, address in zip(ranks.without(1), ADDRESSES, strict=True):
        rank.run(plug_in, address)


def take_name(name, folder, known_hosts):
    """Gives this process a host name, and `folder/name` as its only source of addresses."""
    libc("unshare", CLONE_NEWUTS | CLONE_NEWNS)
    socket.sethostname(name)
    (folder / name).write_text(f"127.0.0.1 localhost\n{known_hosts}\n")
    (folder / "sources").write_text("hosts: files\n")
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    subprocess.run(["mount", "--bind", folder / name, "/etc/hosts"], check=True)
    subprocess.run(["mount", "--bind", folder / "sources", "/etc/nsswitch.conf"], check=True)


def name_hosts(ranks, folder, known_to_node0, known_to_node1):
    for rank in ranks[:2]:
        rank.run(take_name, "node0", folder, known_to_node0)
    ranks[2].run(take_name, "node1", folder, known_to_node1)


def spawn(*command, **options):
    """For a rank to run: starts a program on its host, which ends with the rank."""
    command = ["setpriv", "--pdeathsig", "KILL", *map(str, command)]
    return subprocess.Popen(command, text=True, **options)


@functools.cache
def _obstacle():
    def probe():
        move_to_a_new_host()
        ip("link add name near type veth peer name far")

    with processes_of(1) as (rank,):
        return rank.start(probe).outcome().message


def need_namespaces():
    if obstacle := _obstacle():
        pytest.skip(f"network namespaces cannot be made here: {obstacle}")


@contextlib.contextmanager
def two_hosts(**env):
    need_namespaces()
    unset = dict.fromkeys(["GLOO_SOCKET_IFNAME", "LOCAL_RANK", "LOCAL_WORLD_SIZE"])
    with processes_of(3, unset | {"MASTER_ADDR": ADDRESSES[0]} | env) as ranks:
        connect_hosts(ranks)
        yield ranks
