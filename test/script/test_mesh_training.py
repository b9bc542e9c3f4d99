"""A scripted MLP, sharded two ways on four processes, trains like the whole model in one."""

import torch

import dist_c10d as dist
from dist_c10d import functional
from support import processes

STEPS = 20


def problem():
    """The batch, the targets, and the initial parameters."""
    generator = torch.Generator().manual_seed(0)
    shapes = [(8, 5), (8, 3), (5, 6), (6,), (6, 3), (3,)]
    x, target, *parameters = (torch.randn(s, generator=generator).double() for s in shapes)
    return x, target, parameters


def shard(parameters, rank):
    up, up_bias, down, down_bias = parameters
    return [up.chunk(2, 1)[rank], up_bias.chunk(2)[rank], down.chunk(2)[rank], down_bias]


class Mlp(torch.nn.Module):
    def __init__(self, parameters):
        super().__init__()
        self.up, self.up_bias, self.down, self.down_bias = (
            torch.nn.Parameter(parameter.clone()) for parameter in parameters
        )

    def forward(self, x):
        return (x @ self.up + self.up_bias).tanh() @ self.down + self.down_bias


class MlpShard(Mlp):
    def __init__(self, parameters, rank):
        super().__init__(shard(parameters, rank))
        self.tp = dist.ProcessGroup("tp", rank=rank, size=2)

    def forward(self, x):
        hidden = (functional.copy_to_group(x, self.tp) @ self.up + self.up_bias).tanh()
        return functional.reduce_from_group(hidden @ self.down, self.tp) + self.down_bias


def train(model, x, target, synchronise=lambda gradients: None):
    parameters = list(model.parameters())
    for _ in range(STEPS):
        gradients = torch.autograd.grad((model(x) - target).square().mean(), parameters)
        synchronise(list(gradients))
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.detach().sub_(0.1 * gradient)
    return [parameter.detach() for parameter in parameters]


def average(gradients: list[torch.Tensor]) -> None:
    dist.all_reduce_coalesced(gradients, dist.ReduceOp.AVG, "dp")


def train_a_shard(_rank):
    mesh = dist.new_mesh({"dp": 2, "tp": 2})
    x, target, parameters = problem()
    model = dist.jit.script(MlpShard(parameters, mesh["tp"].rank()))
    half = mesh["dp"].rank()
    return train(model, x.chunk(2)[half], target.chunk(2)[half], dist.jit.script(average))


def test_training_reaches_the_weights_of_a_single_process(backend):
    x, target, initial = problem()
    expected = train(Mlp(initial), x, target)
    assert not any(map(torch.allclose, expected, initial))
    for rank, weights in enumerate(processes.run(train_a_shard, 4, backend)):
        torch.testing.assert_close(weights, shard(expected, rank % 2), rtol=1e-10, atol=1e-12)
