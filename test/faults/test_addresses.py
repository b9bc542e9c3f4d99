"""The master's address as clusters give it. Ranks 0 and 1 are on node0, and rank 2 on node1."""

import contextlib
import os
import socket
import threading
from datetime import timedelta

import proc_files
import pytest
import torch
from namespaces import ADDRESSES, ip, name_hosts, two_hosts
from remote_ranks import join, me, total

import dist_c10d as dist

BRIEF = timedelta(seconds=1)
SERVICE = "192.0.2.99"
DEBIAN_NAMES = ["127.0.1.1 node0", f"127.0.1.1 node1\n{ADDRESSES[0]} node0"]
BY_INTERFACE = {"GLOO_SOCKET_IFNAME": "wire"}
BY_LAUNCHER = {"LOCAL_WORLD_SIZE": 2}


def tell(name, value):
    os.environ[name] = value


def store_addresses(ranks):
    addresses = (address for *_, address in proc_files.listeners(ranks[0].pid))
    return {address[0] for address in addresses if address[1] == ranks[0].job.port}


def assert_job_works(ranks):
    assert ranks.run(total) == [111] * 3
    ranks.run(dist.new_group, name="later")
    assert ranks.run(total, "later") == [111] * 3


def test_a_name_that_starts_to_resolve_late(tmp_path):
    with two_hosts(MASTER_ADDR="master", **BY_INTERFACE) as ranks:
        name_hosts(ranks, tmp_path, "", "")
        calls = ranks.start(join, None).blocked(1)
        for host in "node0", "node1":
            with open(tmp_path / host, "a") as known_hosts:
                known_hosts.write(f"{ADDRESSES[0]} master\n")
        calls.values()
        assert_job_works(ranks)
        assert store_addresses(ranks) == {ADDRESSES[0]}


def test_a_name_that_moves_to_another_address(tmp_path):
    with two_hosts(MASTER_ADDR="master") as ranks:
        name_hosts(ranks, tmp_path, f"{ADDRESSES[0]} master", f"{ADDRESSES[1]} master")
        calls = ranks.start(join, None).blocked(0.2)
        (tmp_path / "node1").write_text(f"{ADDRESSES[0]} master\n")
        calls.values()
        assert_job_works(ranks)


def test_a_name_that_never_resolves_is_named(tmp_path):
    with two_hosts(MASTER_ADDR="mister") as ranks:
        name_hosts(ranks, tmp_path, "", "")
        ranks.start(join, None, timeout=BRIEF).fail_with("StoreError", 'find the host "mister"')


@pytest.mark.parametrize("sign", [BY_INTERFACE, BY_LAUNCHER], ids=str)
def test_rank_0_is_told_localhost(sign, tmp_path):
    def start_again():
        dist.destroy_process_group()
        join(None)

    with two_hosts(**sign) as ranks:
        name_hosts(ranks, tmp_path, "", "")
        ranks[0].run(tell, "MASTER_ADDR", "localhost")
        ranks.run(join, None)
        assert store_addresses(ranks) == {"127.0.0.1", ADDRESSES[0]}
        ranks.run(start_again)
        assert_job_works(ranks)
        ranks.run(dist.destroy_process_group)
        assert store_addresses(ranks) == set()


@pytest.mark.parametrize("sign", [BY_INTERFACE, BY_LAUNCHER], ids=str)
def test_the_masters_name_is_loopback_on_its_own_host(sign, tmp_path):
    def echo(value):
        store = dist.TCPStore("node0", int(os.environ["MASTER_PORT"]), -1, False)
        store.set("large", value)
        return store.get("large") == value

    with two_hosts(MASTER_ADDR="node0", **sign) as ranks:
        name_hosts(ranks, tmp_path, *DEBIAN_NAMES)
        ranks.run(join, None)
        assert_job_works(ranks)
        assert store_addresses(ranks) == {"127.0.1.1", ADDRESSES[0]}
        assert ranks[1].run(echo, "0123456" * 1_000_000)


@pytest.mark.parametrize("why", ["no sign of other hosts", "two interfaces"])
def test_a_store_that_stays_on_loopback_says_so(why, tmp_path):
    with two_hosts(MASTER_ADDR="node0", **BY_LAUNCHER if why == "two interfaces" else {}) as ranks:
        name_hosts(ranks, tmp_path, *DEBIAN_NAMES)
        if why == "two interfaces":
            ranks[0].run(ip, "link add name other type bridge")
            ranks[0].run(ip, "address add 198.51.100.1/24 dev other")
        calls = ranks.without(1).start(join, None, timeout=BRIEF)
        calls[0].fail_with("StoreError", "ranks 1, 2", "loopback", "GLOO_SOCKET_IFNAME")
        calls[1].fail_with("StoreError", "node0", ADDRESSES[0], "refused")


def test_a_job_on_one_host_stays_on_loopback_whatever_interface_is_named():
    one_host = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    with two_hosts(**one_host, **BY_INTERFACE) as ranks:
        ranks[:2].run(join, None)
        assert store_addresses(ranks) == {"127.0.0.1"}


def forward_service():
    """As a cluster's proxy does, it accepts connections whether or not the master is up."""
    port = int(os.environ["MASTER_PORT"])
    ip(f"address add {SERVICE}/32 dev wire")
    listener = socket.create_server((SERVICE, port))

    def copy(source, destination):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                destination.sendall(data)
            destination.shutdown(socket.SHUT_RDWR)

    def serve():
        while True:
            client, _ = listener.accept()
            try:
                master = socket.create_connection((ADDRESSES[0], port))
            except OSError:
                client.close()
                continue
            for ends in (client, master), (master, client):
                threading.Thread(target=copy, args=ends, daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()


@pytest.mark.parametrize("sign", [BY_INTERFACE, BY_LAUNCHER], ids=str)
def test_the_address_of_a_service_that_is_forwarded_to_rank_0(sign):
    with two_hosts(MASTER_ADDR=SERVICE, **sign) as ranks:
        ranks[2].run(forward_service)
        early = ranks[1:].start(join, None).blocked(0.2)
        ranks[0].run(join, None)
        early.values()
        assert_job_works(ranks)
        assert store_addresses(ranks) == {ADDRESSES[0]}


def test_an_address_of_another_host_is_named():
    with two_hosts(MASTER_ADDR=ADDRESSES[1]) as ranks:
        call = ranks[0].start(join, None)
        call.fail_with("StoreError", f"{ADDRESSES[1]} is not an address of", "GLOO_SOCKET_IFNAME")


@pytest.mark.parametrize("through", ["env://", "tcp://"])
def test_torch_with_host_names_that_are_loopback_and_no_interface_named(through, tmp_path):
    def sum_through_torch():
        address = f"{ADDRESSES[0]}:{os.environ['MASTER_PORT']}" if through == "tcp://" else ""
        torch.distributed.init_process_group(
            "dist_c10d", through + address, rank=me.rank, world_size=3
        )
        x = torch.tensor([10**me.rank])
        torch.distributed.all_reduce(x)
        return x.item()

    with two_hosts(**{"MASTER_ADDR": None} if through == "tcp://" else {}) as ranks:
        name_hosts(ranks, tmp_path, "127.0.1.1 node0", "127.0.1.1 node1")
        # So that only the route to the store tells which interface is the job's.
        ranks.without(1).run(ip, "link add name other type bridge")
        ranks.without(1).run(ip, "address add 198.51.100.1/24 dev other")
        assert ranks.run(sum_through_torch) == [111] * 3
