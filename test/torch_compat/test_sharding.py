"""Each test fails once torch has a public way to do what a piece of `sharding` does."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.overrides import TorchFunctionMode

from dist_c10d._torch_compat import sharding


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (nn, "BatchNorm"),
        (nn.Module(), "forward_hooks"),
        (torch.overrides, "TorchDispatchMode"),
        (torch.overrides, "DisableTorchFunctionSubclass"),
        (torch.autograd.graph, "queue_callback"),
    ],
)
def test_sharding_is_needed_for_a_name_that_is_not_public(owner, name):
    assert not hasattr(owner, name)


def test_sharding_is_needed_to_name_the_functions_that_a_subclass_is_shown():
    class Names(TorchFunctionMode):
        def __torch_function__(self, func, _types, args=(), kwargs=None):
            names.add(func.__name__)
            return func(*args, **(kwargs or {}))

    names, scaler = set(), torch.amp.GradScaler("cpu")
    weight = nn.Parameter(torch.ones(1, 4, 4))
    with Names():
        y = F.grouped_mm(torch.ones(2, 4), weight, offs=torch.tensor([2], dtype=torch.int32))
        scaler.scale(y.square().sum()).backward()
        scaler.unscale_(torch.optim.SGD([weight]))
        nn.utils.get_total_norm([weight.grad], foreach=True)
    assert names >= {sharding.GROUPED_PRODUCT, sharding.NORMS_OF_A_LIST, sharding.UNSCALE_GRADIENTS}
