"""SyncBatchNorm on parts of a batch is BatchNorm on the whole."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import dist_c10d as dist
from support.models import reloaded


def frozen(layer):
    layer.track_running_stats = False
    return layer


LAYERS = {
    "1d": (lambda: nn.BatchNorm1d(3), (3,)),
    "1d, frozen": (lambda: frozen(nn.BatchNorm1d(3)), (3,)),
    "2d, cumulative": (lambda: nn.BatchNorm2d(3, momentum=None), (3, 2, 2)),
    "3d, bare": (lambda: nn.BatchNorm3d(3, affine=False, track_running_stats=False), (3, 1, 2, 2)),
}


def train(model, batches, weights):
    """The outputs and the inputs' gradients of each step. The last is in evaluation mode."""
    seen = []
    for step, (batch, weight) in enumerate(zip(batches, weights, strict=True)):
        x = batch.clone().requires_grad_()
        y = model.train(step < len(batches) - 1)(x)
        (y * weight).sum().backward()
        seen += [y.detach(), x.grad]
    return seen


@pytest.mark.parametrize("form", ["eager", "script"])
@pytest.mark.parametrize("sizes", [[4, 0, 1], [2, 3]], ids=str)
@pytest.mark.parametrize("layer", LAYERS)
def test_values_gradients_and_running_statistics(layer, sizes, form):
    torch.manual_seed(0)
    make, shape = LAYERS[layer]
    whole = nn.Sequential(make()).double()
    for parameter in whole.parameters():
        nn.init.normal_(parameter)
    parts = [dist.nn.SyncBatchNorm.convert(copy.deepcopy(whole)) for _ in sizes]
    if form == "script":
        parts = [reloaded(dist.jit.script(part)) for part in parts]
    batches, weights = torch.randn(2, 4, 5, *shape, dtype=torch.float64) * 3 + 1

    def on_rank(rank):
        return train(parts[rank], batches.split(sizes, 1)[rank], weights.split(sizes, 1)[rank])

    seen = dist.run_local(on_rank, len(sizes))
    assert_close(
        [torch.cat(item) for item in zip(*seen, strict=True)], train(whole, batches, weights)
    )
    for part in parts:
        assert_close(dict(part.named_buffers()), dict(whole.named_buffers()))
    for name, parameter in whole.named_parameters():
        assert_close(sum(dict(p.named_parameters())[name].grad for p in parts), parameter.grad)


@pytest.mark.parametrize(("dtype", "mean"), [(torch.float32, 1e4), (torch.bfloat16, 10)])
def test_a_large_mean_or_a_narrow_dtype_loses_little(dtype, mean):
    torch.manual_seed(0)
    x = (torch.randn(600, 2) + mean).to(dtype)
    parts = dist.run_local(lambda rank: dist.nn.SyncBatchNorm(2)(x.chunk(2)[rank]), 2)
    expected = nn.BatchNorm1d(2).double()(x.double()).to(dtype)
    assert_close(torch.cat(parts), expected, atol=0.02, rtol=0)


def test_batches_that_are_all_empty_leave_the_statistics_alone():
    def on_rank(_rank):
        layer = dist.nn.SyncBatchNorm(2)
        assert layer(torch.empty(0, 2)).shape == (0, 2)
        return layer.running_mean.tolist(), layer.running_var.tolist()

    assert dist.run_local(on_rank, 2) == [([0, 0], [1, 1])] * 2
