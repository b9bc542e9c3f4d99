"""A saved set says whether its calls may change what its shards hold."""

import pytest
import torch
from torch import nn

import dist_c10d as dist
from dist_c10d.saving import state


class Writing(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("kept", torch.zeros(2, 2))
        self.norm = nn.BatchNorm1d(2)
        self.seen = [0]
        self.count = 0


class ToAView(Writing):
    def forward(self, x):
        self.kept.view(-1)[1:3].copy_(x[0])


class ThroughALoop(Writing):
    def forward(self, x):
        for _ in range(x.size(0)):
            x.add_(1)
            x = self.kept


class ToAList(Writing):
    def forward(self, x):
        self.seen.append(1)


class ToANumber(Writing):
    def forward(self, x):
        self.count += 1


class ByACall(Writing):
    def forward(self, x):
        dist.all_reduce(self.kept)


class ByAMethod(Writing):
    def __init__(self):
        super().__init__()
        self.group = dist.ProcessGroup("world")

    def forward(self, x):
        self.group.allreduce([self.kept]).wait()


class ThroughAList(Writing):
    def forward(self, x):
        copies = [self.kept for _ in range(x.size(0))]
        copies[0].add_(1)


class ToACopy(Writing):
    def forward(self, x):
        y = x @ self.kept.t()
        dist.all_reduce(y.relu_())
        return self.norm(y)


@pytest.mark.parametrize("kind", Writing.__subclasses__())
def test_state_is_found_in_a_graph(kind):
    for is_training in (False, True):
        model, expected = kind().train(is_training), kind is not ToACopy or is_training
        assert state.is_kept_by_script(dist.jit.script(model)) == expected
        if kind not in (ToAList, ToANumber, ByAMethod):
            program = dist.export(model, (torch.ones(2, 2),))
            assert state.is_kept_by_program(program) == expected
            assert state.is_kept_by_program(program.run_decompositions({})) == expected
