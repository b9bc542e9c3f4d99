"""A sender that is ahead of its receiver waits, and holds up none of its own other messages."""

import resource
import time

import pytest
import torch

import dist_c10d as dist
from support import processes
from support.errors import raises

MIB = 2**20


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def flood(rank, calls, size, count):
    x, last = torch.zeros(size, dtype=torch.uint8), torch.zeros(1)
    if rank == 0:
        for i in range(count):
            calls.send(x.fill_(i % 251), 1)
        calls.send(last + 7, 1, tag=1)
        return 0
    before = peak_mib()
    on_another_tag = calls.irecv(last, 0, tag=1)
    time.sleep(1)
    for i in range(count):
        calls.recv(x, 0)
        assert x[0] == x[-1] == i % 251
    on_another_tag.wait()
    assert last.item() == 7
    return peak_mib() - before


def flood_ours(rank, *sizes):
    return flood(rank, dist, *sizes)


def flood_torchs(rank, *sizes):
    torch.distributed.init_process_group("dist_c10d")
    grown = flood(rank, torch.distributed, *sizes)
    torch.distributed.destroy_process_group()
    return grown


@pytest.mark.parametrize("backend", ["shm", "gloo", "ucx"])
@pytest.mark.parametrize("size", [MIB // 8, 5 * MIB, 100 * MIB])
@pytest.mark.measures_memory
def test_a_fast_sender_cannot_fill_the_receivers_memory(backend, size):
    assert processes.run(flood_ours, 2, backend, size, 500 * MIB // size)[1] < 60


def test_nor_can_it_through_torch_distributed():
    with processes.Job(2) as job:
        job.start_all(flood_torchs, MIB, 500)
        assert job.results()[1] < 60


def both_ways_in_reverse(rank, size, count):
    """Each sends far more than may be set aside, and asks for the other's last message first."""
    peer, x = 1 - rank, torch.zeros(size, dtype=torch.uint8)
    for _ in range(2):
        sends = [dist.isend(torch.full_like(x, tag + rank), peer, tag=tag) for tag in range(count)]
        for tag in reversed(range(count)):
            assert dist.recv(x, None if tag % 2 else peer, tag=tag) == peer
            assert x[0] == x[-1] == tag + peer
        dist.wait_all(sends)


@pytest.mark.parametrize("backend", ["shm", "gloo", "ucx"])
@pytest.mark.parametrize(("size", "count"), [(MIB, 50), (65 * MIB, 2)])
def test_messages_that_wait_hold_up_no_others(backend, size, count):
    processes.run(both_ways_in_reverse, 2, backend, size, count)


def offer_to_one_that_leaves(rank):
    if rank == 1:
        dist.recv(torch.zeros(1), 0, tag=1)
        return
    large = dist.isend(torch.zeros(65 * MIB, dtype=torch.uint8), 1)
    dist.send(torch.zeros(1), 1, tag=1)
    with raises("PeerLost", "rank 1"):
        large.wait()


def test_a_message_that_waits_ends_when_its_receiver_leaves(backend):
    processes.run(offer_to_one_that_leaves, 2, backend)
