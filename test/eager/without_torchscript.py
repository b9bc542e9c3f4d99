"""A program that takes TorchScript out of torch, and then uses the package."""

import copy
import pickle
import sys
from pathlib import Path

import pytest
import torch
import torch._dynamo
import torch.distributed._functional_collectives


def remove_torchscript():
    for module in ("_async", "_freeze", "_serialization"):
        sys.modules[f"torch.jit.{module}"] = None
    del torch.classes
    torch.ops.dist_c10d = None


remove_torchscript()

import dist_c10d as dist  # noqa: E402
from support.errors import raises  # noqa: E402


def communicate(rank):
    peer, x = 1 - rank, torch.tensor([1.0 + rank])
    tp = dist.new_mesh({"tp": 2})["tp"]
    assert isinstance(tp, dist.ProcessGroup)

    assert dist.all_reduce(x, group=dist.ProcessGroup("tp", rank=rank), async_op=True).wait()
    assert tp.allreduce([x], op="sum").get_future().wait()[0].item() == 6
    dist.frontend().all_reduce(x.as_subclass(type("Subclass", (torch.Tensor,), {})))
    assert x.item() == 12

    batch = [dist.P2POp(dist.isend, torch.tensor([7.0 + rank]), peer), dist.P2POp("irecv", x, peer)]
    dist.wait_all(dist.batch_isend_irecv(batch))
    assert x.item() == 7 + peer

    dist.functional.all_gather(x.requires_grad_(), group=tp).sum().backward()
    assert x.grad.item() == 2

    with raises("InvalidArgument", "median"):
        dist.all_reduce(x, "median")
    with pytest.raises(TypeError, match=r"all_reduce\(Tensor tensor"):
        dist.all_reduce(3)
    return tp.stats()["calls"]


def use_stores_and_handles():
    server = dist.TCPStore("127.0.0.1", 0, is_master=True)
    store = dist.PrefixStore("job", dist.TCPStore("127.0.0.1", server.port()))
    store.set("key", "value")
    assert store.as_store().get("key") == "value"
    assert dist.init_process_group("shm", store=store, rank=0, world_size=1).size() == 1

    handle = dist.ProcessGroup("absent", rank=1, size=2)
    assert pickle.loads(pickle.dumps(handle)).rank() == copy.deepcopy(handle).rank() == 1


class Doubling(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.world = dist.ProcessGroup("world", rank=0, size=1)

    def forward(self, x):
        return dist.functional.all_reduce(x) + dist.functional.all_reduce(x, group=self.world)


def compile_and_export():
    x = torch.ones(1)
    assert torch.export.export(Doubling(), (x,)).module()(x).item() == 2
    assert torch.compile(Doubling(), fullgraph=True, backend="eager")(x).item() == 2


def be_told_why_not():
    for name in dist.jit.__all__:
        with raises("Unavailable", f"jit.{name} needs TorchScript", "torch.jit._async"):
            getattr(dist.jit, name)(Doubling())
    with raises("Unavailable", "load of a .pt needs TorchScript"):
        dist.load(Path(__file__).parents[1] / "fixtures/0.1.0/classic.pt")


assert min(dist.run_local(communicate, 2)) > 0
use_stores_and_handles()
compile_and_export()
be_told_why_not()
mapped = Path("/proc/self/maps").read_text()
assert "libdist_c10d_core.so" in mapped
assert "libdist_c10d.so" not in mapped
