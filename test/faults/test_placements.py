"""Groups with shared memory inside hosts and a network between them."""

import hashlib
import itertools
import signal

import pytest
import torch
from remote_ranks import PATIENCE_SECONDS, group_of, me, state, total

import dist_c10d as dist
from support.board import wait_until

on_each_network = pytest.mark.parametrize("backend", ["shm+gloo", "shm+ucx"])


def digests_of_reductions():
    """The terms span many orders of magnitude, so that any other order gives other bits."""
    size, digests = dist.get_world_size(), {}
    generator = torch.Generator().manual_seed(me.rank)
    for dtype, count, op in itertools.product(
        [torch.float32, torch.bfloat16], [size * 7, size * 20_011], ["sum", "avg"]
    ):
        x = torch.randn(2, count, generator=generator)
        x = (x[0] * (3 * x[1]).exp()).to(dtype)
        summed, reduced, part = x.clone(), x.clone(), x.new_empty(count // size)
        dist.all_reduce(summed, op)
        dist.reduce(reduced, 1, op)
        dist.reduce_scatter_tensor(part, x, op)
        results = torch.cat([summed, reduced, part]).view(torch.uint8)
        digests[str(dtype), count, op] = hashlib.sha256(results.numpy()).hexdigest()
    return digests


@pytest.fixture(scope="module")
def digests_on_one_host():
    with group_of(5, "shm") as ranks:
        return ranks.run(digests_of_reductions)


@pytest.mark.parametrize(
    ("backend", "placement"),
    [("shm+gloo", [0, 1, 1, 1, 2]), ("shm+ucx", [0, 1, 0, 1, 0]), ("shm+ucx", [0, 0, 2, 1, 2])],
    ids=["uneven", "interleaved", "both"],
)
def test_bits_are_those_of_one_host(backend, placement, digests_on_one_host):
    with group_of(5, backend, placement=placement) as ranks:
        assert ranks.run(digests_of_reductions) == digests_on_one_host


TENSOR_BYTES = 6 << 20


def move_a_tensor(collective):
    size = dist.get_world_size()
    whole = torch.full((size, TENSOR_BYTES // 4 // size), me.rank + 1.0)
    own = whole[me.rank].clone()
    if collective == "all_reduce":
        dist.all_reduce(whole)
        return bool(whole.eq(size * (size + 1) / 2).all())
    if collective == "reduce_scatter":
        dist.reduce_scatter_tensor(own, whole)
        return bool(own.eq(size * (size + 1) / 2).all())
    if collective == "broadcast":
        dist.broadcast(whole, 1)
        return bool(whole.eq(2).all())
    dist.all_gather_into_tensor(whole, own)
    return bool(whole.eq(torch.arange(size).unsqueeze(1) + 1).all())


@pytest.mark.parametrize(
    ("backend", "hosts", "each"),
    [
        ("shm+gloo", 2, 4),
        ("shm+ucx", 4, 3),
        pytest.param("shm+ucx", 2, 4, marks=pytest.mark.on_request),
        pytest.param("shm+gloo", 4, 3, marks=pytest.mark.on_request),
    ],
)
def test_the_busiest_host_sends_one_tensor_or_two(backend, hosts, each):
    placement = [rank // each for rank in range(hosts * each)]
    with group_of(hosts * each, backend, placement=placement) as ranks:
        for collective in ("all_reduce", "reduce_scatter", "broadcast", "all_gather"):
            before = {host: host.bytes_sent() for host in ranks[0].job.hosts}
            assert all(ranks.run(move_a_tensor, collective))
            tensors = max(host.bytes_sent() - sent for host, sent in before.items()) / TENSOR_BYTES
            assert 0.5 <= tensors <= (2.2 if collective == "all_reduce" and hosts > 2 else 1.1)


@on_each_network
def test_a_small_all_reduce_crosses_the_link_once(backend):
    """One host's ranks finish, though the other's stop before they could have heard from them."""
    count = 1000
    with group_of(4, backend) as ranks:
        assert ranks.run(total) == [1111] * 4
        far = ranks[0].job.hosts[1]
        both_terms = far.bytes_sent() + 2 * 8 * count
        early = ranks[2:].start(total, count=count)
        wait_until(lambda: far.bytes_sent() >= both_terms, PATIENCE_SECONDS, "their terms to go")
        for rank in ranks[2:]:
            rank.stop()
        assert ranks[:2].run(total, count=count) == [1111] * 2
        for rank in ranks[2:]:
            rank.signal(signal.SIGCONT)
        assert early.values() == [1111] * 2


@on_each_network
def test_a_mismatch_is_found_before_any_write(backend):
    def disagree(counts):
        me.x = torch.ones(counts[me.rank == 3])
        dist.all_reduce(me.x)

    with group_of(4, backend) as ranks:
        for counts in [(4, 5), (4, 200_000), (200_001, 200_000)]:
            calls = ranks.start(disagree, counts)
            calls.fail_with("Mismatch", ranks[3].label, *(f"of {count} Float" for count in counts))
            assert all(ranks.run(lambda: bool(me.x.eq(1).all())))
            ranks.run(lambda: dist.ProcessGroup("world").rebuild())


def keep_summing(count, **options):
    while True:
        assert total(count=count, **options) == 1111


@on_each_network
@pytest.mark.parametrize(
    ("victims", "count"), [([2], 4), ([2, 3], 200_000)], ids=["leader", "host"]
)
def test_every_survivor_names_the_killed(backend, victims, count):
    with group_of(4, backend) as ranks:
        calls = ranks.start(keep_summing, count).blocked(0.2)
        for victim in victims:
            ranks[victim].signal(signal.SIGKILL)
        survivors = ranks.without(*victims)
        for rank in survivors:
            message = calls[rank.rank].fail_with("PeerLost").message
            assert any(ranks[victim].label in message for victim in victims), message
        wait_until(
            lambda: survivors.run(state) == [("PeerLost", victims)] * len(survivors),
            PATIENCE_SECONDS,
            "all of them to be listed",
        )
        survivors.run(lambda: dist.ProcessGroup("world").shrink())
        expected = 1111 - sum(10**victim for victim in victims)
        assert survivors.run(total, count=count) == [expected] * len(survivors)


@on_each_network
def test_each_side_of_a_cut_link_names_the_other(backend):
    with group_of(4, backend) as ranks:
        calls = ranks.start(keep_summing, 200_000, timeout_ms=1500).blocked(0.2)
        ranks[0].job.cluster.switch.run("ip link set port1 nomaster")
        for call, others in zip(calls, [ranks[2:], ranks[2:], ranks[:2], ranks[:2]], strict=True):
            call.fail_with("Timeout", *(other.label for other in others))
