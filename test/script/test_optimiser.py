"""Programs that tempt TorchScript to drop, merge, fold or reorder a call.

Each must give eager's values and eager's sequence of calls, however it was compiled.
"""

import functools
import time

import pytest
import torch

import dist_c10d as dist
from dist_c10d import functional
from support import processes
from support.models import frozen, recorded_calls, reloaded

# The profiling executor watches the first run, and optimises the ones after it.
RUNS = 4


class Program(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.group = dist.ProcessGroup("world")
        self.weight = torch.nn.Parameter(torch.arange(4.0))


class UnusedResults(Program):
    def forward(self, x):
        functional.all_reduce(x, "sum", self.group)
        functional.all_gather(x[:1], 0, "world")
        dist.all_reduce(torch.ones(2))
        self.group.allreduce([torch.ones(3)]).wait()
        dist.barrier()
        return x


class IdenticalCalls(Program):
    def forward(self, x):
        dist.barrier(self.group)
        dist.barrier(self.group)
        return functional.all_reduce(x) + functional.all_reduce(x)


class ConstantArguments(Program):
    def forward(self, x):
        ones = torch.ones(4)
        dist.all_reduce(ones)
        return x + ones + functional.all_reduce(self.weight) + functional.all_reduce(torch.ones(4))


class RankAndSizeAreNotConstants(Program):
    def forward(self, x):
        y = functional.all_reduce(x)
        if self.group.rank() == 0:
            y = y * dist.get_world_size()
        return y + dist.get_rank() + self.group.size()


class SameExpressionAroundAWrite(Program):
    def forward(self, x):
        y = x.detach() + 1
        before = y * 3 + 1
        dist.all_reduce(y)
        after = y * 3 + 1
        return torch.stack([before, after])


class WriteThroughAView(Program):
    def forward(self, x):
        y = x.detach() * 2
        before = y.sum()
        dist.broadcast(y[1:3], 1, self.group)
        return y + before + y.sum()


class IdenticalBuffers(Program):
    def forward(self, x):
        first, second = torch.zeros(4), torch.zeros(4)
        dist.all_gather([first, second], x)
        return first - 2 * second


class CloneThatLooksNeedless(Program):
    def forward(self, x):
        y = x.detach()
        copy, plus_zero, times_one = y.clone(), y + 0, y * 1
        dist.all_reduce_coalesced([copy, plus_zero, times_one])
        return torch.stack([y, copy, plus_zero, times_one])


class ResultThatLooksLikeItsInput(Program):
    def forward(self, x):
        y = x.detach() + 1
        functional.copy_to_group(y).add_(5)
        functional.broadcast(y, 0).mul_(7)
        return y


class ReadAfterWait(Program):
    def forward(self, x):
        y = x.detach() + 1
        work = self.group.allreduce([y])
        unrelated = (x * 2 + 1).relu()
        work.wait()
        return (y * 2 + 1).relu() + unrelated


class ReadThroughResult(Program):
    def forward(self, x):
        work = self.group.allreduce([x.detach() + 1])
        return work.result()[0] * 3 + dist.jit.wait(work.get_future())[0]


class LoopInvariantCall(Program):
    def forward(self, x):
        total = torch.zeros(4)
        for _ in range(3):
            total = total + functional.all_reduce(x)
        for _ in range(x.size(0)):
            dist.barrier()
        return total


class UsedInReverseOrder(Program):
    def forward(self, x):
        first = functional.all_reduce(x[:1])
        second = functional.all_reduce(x[:2])
        third = functional.all_reduce(x)
        return ((third * 2).tanh() + second.sum()).sigmoid() * first


class UsedInOneBranch(Program):
    def forward(self, x):
        y = functional.all_reduce(x)
        return y if dist.get_rank() == 0 else x


class BetweenFusibleOps(Program):
    def forward(self, x):
        y = functional.copy_to_group((x * self.weight + 1).tanh(), self.group)
        z = functional.reduce_from_group((y * y + x).sigmoid(), self.group)
        return (z * y + 2).relu()


class Messages(Program):
    def forward(self, x):
        y = torch.zeros(4)
        before = y + 1
        if dist.get_rank() == 0:
            dist.send(x, 1)
            dist.recv(y, 1)
        else:
            dist.recv(y, 0)
            dist.send(y * 2, 0)
        return before + (y + 1)


FORMS = {
    "script": dist.jit.script,
    "save and load": lambda program: reloaded(dist.jit.script(program)),
    "freeze": frozen,
    "freeze, save and load": lambda program: reloaded(frozen(program)),
    "optimize_for_inference": lambda program: dist.jit.optimize_for_inference(frozen(program)),
}


def observe(model, rank, run):
    """The output, and the calls made. Each run has its own input, so that none can be cached."""
    with recorded_calls() as calls:
        output = model(torch.arange(4.0) + 10 * rank + run)
    return output.detach(), calls


@functools.cache
def compiled_forms(program):
    """One copy for each of two ranks, made with no live group, so that a folded call raises."""
    return {form: [build(program()) for _ in range(2)] for form, build in FORMS.items()}


@pytest.mark.parametrize("program", Program.__subclasses__(), ids=lambda cls: cls.__name__)
def test_compiled_forms_match_eager(program, backend):
    forms = compiled_forms(program)

    def compare(rank):
        for run in range(RUNS):
            expected, expected_calls = observe(program(), rank, run)
            assert expected_calls
            for form, models in forms.items():
                output, calls = observe(models[rank], rank, run)
                assert calls == expected_calls, (form, run)
                torch.testing.assert_close(output, expected, msg=f"{form}, run {run}")

    dist.run_local(compare, 2, backend)


def compile_with_a_live_group(_rank):
    with recorded_calls() as calls:
        for build in FORMS.values():
            build(ConstantArguments())
    return calls


def test_compiling_makes_no_call():
    assert processes.run(compile_with_a_live_group, 1) == [[]]


def test_unused_and_identical_calls_each_run(backend):
    models = [dist.jit.script(UnusedResults()), dist.jit.script(IdenticalCalls())]

    def count(_rank):
        counts = []
        for model in models * RUNS:
            model(torch.ones(4))
            counts.append(dist.ProcessGroup("world").stats()["calls"] - sum(counts))
        return counts

    assert dist.run_local(count, 2, backend) == [[5, 4] * RUNS] * 2


def test_a_read_after_wait_sees_the_sum_though_a_peer_is_late(backend):
    @dist.jit.script
    def add_up(x: torch.Tensor) -> torch.Tensor:
        y = x + 1
        work = dist.all_reduce(y, async_op=True)
        assert work is not None
        work.wait()
        return y * 2

    def run(rank):
        for _ in range(RUNS):
            add_up(torch.tensor([0.0]))
        time.sleep(0.3 * rank)
        return add_up(torch.tensor([10.0 * rank])).item()

    assert dist.run_local(run, 2, backend) == [24, 24]
