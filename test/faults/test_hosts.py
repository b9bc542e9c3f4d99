"""Two hosts, made of network namespaces that end with the ranks: 0 and 1 on one, 2 on the other."""

import pytest
import torch
from namespaces import ip, move_to_a_new_host, need_namespaces, plug_in, two_hosts
from remote_ranks import join, me, processes_of, state, total, within

import dist_c10d as dist


def test_auto_adds_a_network_between_hosts_and_none_within_one():
    with two_hosts(DIST_C10D_NETWORK="gloo") as ranks:
        ranks.run(join, None)
        assert ranks.run(dist.get_backend) == ["cpu:shm+gloo,cuda:nccl"] * 3
        assert ranks.run(total) == [111] * 3

        ranks[1:].run(dist.new_group, [1, 2], name="far")
        assert ranks[1:].run(dist.get_backend, "far") == ["cpu:gloo,cuda:nccl"] * 2

        ranks[:2].run(dist.new_group, [0, 1], name="near")
        assert ranks[:2].run(dist.get_backend, "near") == ["cpu:shm,cuda:nccl"] * 2
        assert ranks[:2].run(total, "near") == [11, 11]


def test_shm_between_hosts_is_unavailable():
    with two_hosts() as ranks:
        ranks.start(join, "shm").fail_with("Unavailable", "host")
        ranks.run(join, "gloo")
        ranks.start(dist.new_group, backend="shm").fail_with("Unavailable", "host")
        assert ranks.run(total) == [111] * 3


@pytest.mark.parametrize("through", ["the store's route", "GLOO_SOCKET_IFNAME"])
def test_values_cross_between_hosts(through, tmp_path):
    def talk():
        from_left, gathered = torch.empty(300_000), torch.empty(3, dtype=torch.int64)
        mine = torch.full_like(from_left, me.rank)
        dist.send_recv(mine, (me.rank + 1) % 3, from_left, (me.rank - 1) % 3)
        dist.all_gather_into_tensor(gathered, torch.tensor([me.rank + 5]))
        return from_left.unique().tolist(), gathered.tolist(), total(count=1_000_000)

    by_name = through == "GLOO_SOCKET_IFNAME"
    with two_hosts(GLOO_SOCKET_IFNAME="wire" if by_name else None) as ranks:
        ranks.run(join, "gloo", init_method=f"file://{tmp_path}/store" if by_name else None)
        assert ranks.run(talk) == [([left], [5, 6, 7], 111) for left in (2, 0, 1)]


def test_a_death_on_another_host_is_noticed_within_a_second():
    def attempt():
        with two_hosts() as ranks:
            ranks.run(join, None)
            # Holds the host, and so its end of the wire, beyond its rank's death.
            with open(f"/proc/{ranks[2].pid}/ns/net"):
                calls = ranks[:2].start(total).blocked()
                killed_at = ranks[2].kill()
                errors = calls.fail_with("PeerLost", ranks[2].label)
            return max(error.ended for error in errors) - killed_at

    within(1.0, attempt)


def test_a_cut_link_gives_a_timeout_on_both_sides_in_time():
    def attempt():
        with two_hosts() as ranks:
            ranks.run(join, None)
            assert ranks.run(total) == [111] * 3
            ranks[2].run(ip, "link set wire down")
            errors = ranks.start(total, timeout_ms=500).fail_with("Timeout")
            assert ranks.run(state) == [("Timeout", [2]), ("Timeout", [2]), ("Timeout", [0, 1])]

            ranks[2].run(ip, "link set wire up")
            ranks.run(lambda: dist.ProcessGroup("world").rebuild())
            assert ranks.run(total) == [111] * 3
            return max(error.seconds for error in errors)

    within(1.0, attempt)


@pytest.mark.parametrize("first_to_time_out", [0, 1, 2])
def test_packets_that_vanish_one_way_give_a_timeout_that_names_both_ends(first_to_time_out):
    need_namespaces()
    addresses = [f"192.0.2.{host}" for host in (1, 2, 3)]
    env = {"MASTER_ADDR": addresses[0], "GLOO_SOCKET_IFNAME": "wire"}
    with processes_of(3, env) as ranks:
        ranks.run(move_to_a_new_host)
        ranks[0].run(ip, "link add name wire type bridge")
        for rank in ranks[1:]:
            port = f"port{rank.rank}"
            ranks[0].run(ip, f"link add name {port} type veth peer name wire netns {rank.pid}")
            ranks[0].run(ip, f"link set {port} master wire up")
        for rank, address in zip(ranks, addresses, strict=True):
            rank.run(plug_in, address)
        ranks.run(join, None)
        assert ranks.run(total) == [111] * 3

        ranks[1].run(ip, f"neighbour replace {addresses[2]} lladdr 02:00:00:00:00:01 dev wire")

        def work():
            while True:
                total(timeout_ms=1500 if me.rank == first_to_time_out else 3000)

        ranks.start(work).fail_with("Timeout", ranks[1].label, "cannot reach", ranks[2].label)


@pytest.mark.parametrize("network", ["gloo", "ucx"])
@pytest.mark.parametrize("call", ["send", "broadcast"])
def test_what_a_member_has_sent_crosses_a_slow_link_after_it_leaves(network, call):
    if network not in dist.available_backends():
        pytest.skip(f"needs {network}")

    def send_and_leave(count):
        group = dist.new_group(name=f"last {count}")
        x = torch.arange(count) if me.rank == 1 else torch.zeros(count, dtype=torch.int64)
        if call == "broadcast":
            dist.broadcast(x, 1, group)
        else:
            [dist.recv, dist.send][me.rank](x, 1 - me.rank, group)
        group.shutdown()
        return torch.equal(x, torch.arange(count))

    with processes_of(2, placement=[0, 1]) as ranks:
        # The socket is then full when the call ends, and a network library keeps the rest.
        ranks[1].job.hosts[1].run("tc qdisc add dev wire root tbf rate 100mbit burst 32k limit 4m")
        ranks.run(join, network)
        for count in 20_000, 130_000, 160_000, 290_000:
            assert ranks.run(send_and_leave, count) == [True, True]
