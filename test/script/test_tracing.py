"""torch.jit.trace records the functional calls themselves, not the values they gave."""

import torch

import dist_c10d as dist
from dist_c10d import functional
from support import processes
from support.models import RowParallel, assert_is_the_whole_layer, recorded_calls, reloaded


class EveryFunctionalCall(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group

    def forward(self, x):
        x = functional.copy_to_group(x, self.group)
        x = functional.all_reduce(x, "avg", self.group) + x
        x = functional.all_gather(x, 1, self.group, [2, 2]).sin()
        x = functional.reduce_scatter(x, "sum", 1, self.group)
        x = functional.broadcast(x, 1, self.group) * x
        x = functional.all_to_all_single(x, None, None, self.group)
        x = functional.shard_dim_all_to_all(x, 0, 1, self.group)
        x = functional.gather_from_group(x, -1, self.group)
        return functional.reduce_from_group(x, self.group)


def observe(model, x):
    x = x.clone().requires_grad_()
    with recorded_calls() as calls:
        y = model(x)
        y.square().sum().backward()
    return y.tolist(), x.grad.tolist(), calls


def trace_and_compare(rank):
    torch.manual_seed(rank)
    for group in (None, "world", dist.ProcessGroup("world")):
        eager = EveryFunctionalCall(group)
        traced = dist.jit.trace(eager, torch.zeros(2, 2), check_trace=False)
        for model in (traced, reloaded(traced)):
            x = torch.randn(2, 2)
            assert observe(model, x) == observe(eager, x), group


def test_a_trace_gives_the_values_gradients_and_calls_of_eager(backend):
    processes.run(trace_and_compare, 2, backend)


def trace_save_and_rename(rank, folder):
    dist.new_group(name="tp")
    path = folder / f"shard{rank}.pt"
    dist.jit.trace(RowParallel(rank), torch.zeros(6), check_trace=False).save(path)
    dist.destroy_process_group("tp")
    dist.new_group(name="serving")
    assert_is_the_whole_layer(dist.load(path, {"tp": "serving"}))


def test_a_traced_module_keeps_its_handle(tmp_path):
    processes.run(trace_save_and_rename, 2, None, tmp_path)
