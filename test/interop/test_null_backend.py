"""The "null" backend has a rank and a size, needs no peer, and refuses to communicate."""

import torch

import dist_c10d as dist
from support import processes
from support.errors import raises
from support.models import RowParallel, to_bytes


def stand_in_for_rank_5(_rank, path):
    dist.init_process_group("NULL", rank=5, world_size=8)
    assert (dist.get_rank(), dist.get_world_size(), dist.get_backend()) == (5, 8, "null")
    mesh = dist.new_mesh({"dp": 4, "tp": 2})
    assert (mesh["dp"].ranks(), mesh["tp"].ranks()) == ([1, 3, 5, 7], [4, 5])

    x = torch.ones(6)
    for call in [
        dist.barrier,
        lambda: dist.all_reduce(x),
        lambda: dist.broadcast(x, 5, async_op=True),
        lambda: dist.send(x, 0),
        lambda: dist.irecv(x),
        lambda: dist.load(path)(x),
    ]:
        with raises("Unavailable", "null"):
            call()
    assert x.tolist() == [1] * 6
    assert dist.ProcessGroup("world").error() is None
    with raises("WrongShard"):
        dist.load(path, {"tp": "dp"})
    dist.destroy_process_group()


def test_one_process_stands_in_for_a_rank_of_a_large_job(tmp_path):
    path = tmp_path / "shard.pt"
    path.write_bytes(to_bytes(dist.jit.script(RowParallel(1))))
    with processes.Job(1) as job:
        no_store = {"MASTER_ADDR": None, "MASTER_PORT": None}
        job.start(0, stand_in_for_rank_5, path, env=no_store).result()
