import concurrent.futures
import time

import pytest

import dist_c10d as dist
from support import processes
from support.errors import raises


def destroy_or_rebuild(rank, name, destroyer):
    group = dist.new_group(name=name) if name != "world" else dist.ProcessGroup(name)
    dist.barrier(group)
    if rank != destroyer:
        processes.board().read("destroyed")
        with raises("PeerLost", f"rank {destroyer}"):
            group.rebuild()
        return processes.board().post("told")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        rebuilding = pool.submit(group.rebuild)
        while group.error() is None:
            time.sleep(0.01)
        dist.destroy_process_group(group)
        with raises("Aborted", "destroyed"):
            rebuilding.result(10)
    processes.board().post("destroyed")
    processes.board().read("told", within=20)
    with raises("GroupNotFound"):
        group.ranks()


@pytest.mark.parametrize("destroyer", [0, 1])
@pytest.mark.parametrize("name", ["world", "tp"])
def test_the_rebuild_ends_and_the_peer_is_told(backend, name, destroyer):
    processes.run(destroy_or_rebuild, 2, backend, name, destroyer)
