"""`create_groups` and DIST_C10D_AUTO_INIT, for models that hold handles of ours."""

import io

import pytest
import torch

import dist_c10d as dist
from support import processes
from support.errors import raises
from support.models import handle_from_state, to_bytes


class Sums(torch.nn.Module):
    def __init__(self, first, second):
        super().__init__()
        self.first, self.second = first, second

    def forward(self, x):
        if self.first.rank() == 0:
            return dist.functional.all_reduce(x, "sum", self.first) + self.second.size()
        return self.second.size() + dist.functional.all_reduce(x, "sum", self.first)


def file_of(first, second):
    return io.BytesIO(to_bytes(dist.jit.script(Sums(first, second))))


def results(fn, size, *args, env=None):
    with processes.Job(size) as job:
        job.start_all(fn, *args, env=env)
        return job.results()


def run_unaware(rank, how):
    names = ["a", "b"]
    file = file_of(*(dist.ProcessGroup(name, size=2) for name in names))
    model = (
        dist.jit.load(file) if "torch" in how else dist.load(file, create_groups=how == "asking")
    )
    return model(torch.ones(1)).item(), [dist.get_process_group_ranks(name) for name in names]


@pytest.mark.parametrize("how", ["asking", "load", "torch's loader"])
def test_a_group_of_the_worlds_size_needs_no_recorded_ranks(how):
    env = {} if how == "asking" else {"DIST_C10D_AUTO_INIT": " 1\r"}
    assert results(run_unaware, 2, how, env=env) == [(4, [[0, 1]] * 2)] * 2


def refuse_to_guess(_rank):
    with raises("GroupNotFound", "does not say which"):
        dist.barrier("tp")
    world = dist.ProcessGroup("world")
    elsewhere = handle_from_state("ProcessGroup", ["tp", "v3", "size=2", "members=3,4"])
    for handle, kind, words in [
        (dist.ProcessGroup("tp"), "GroupNotFound", "does not say which"),
        (dist.ProcessGroup("tp", size=2), "GroupNotFound", "does not say which"),
        (dist.ProcessGroup("tp", size=4), "WrongShard", "only ranks 0-2"),
        (elsewhere, "WrongShard", "among ranks 3, 4"),
    ]:
        with raises(kind, words):
            dist.load(file_of(handle, world), create_groups=True)


def test_members_are_never_guessed():
    results(refuse_to_guess, 3, env={"DIST_C10D_AUTO_INIT": "1"})


def call_with_no_group(_rank, kind, words):
    with raises(kind, words):
        dist.barrier()


@pytest.mark.parametrize(
    ("env", "kind", "words"),
    [
        ({"DIST_C10D_AUTO_INIT": "0"}, "GroupNotFound", "init_process_group"),
        ({"DIST_C10D_AUTO_INIT": "yes"}, "InvalidArgument", "must be 0 or 1"),
        (
            {"DIST_C10D_AUTO_INIT": "1", "RANK": None, "WORLD_SIZE": None},
            "InvalidArgument",
            "launch",
        ),
    ],
)
def test_a_first_call_that_cannot_join_says_why(env, kind, words):
    results(call_with_no_group, 1, kind, words, env=env)


@pytest.mark.parametrize("members", ["", "0", "0,0", "0,-1", "0,x", "0,99999999999"])
def test_impossible_members_are_refused(members):
    with raises("InvalidArgument"):
        handle_from_state("ProcessGroup", ["tp", "v3", "size=2", f"members={members}"])
