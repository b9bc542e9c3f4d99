"""A ProcessGroup is a name, and perhaps a rank and size, that finds its group when used."""

import copy
import pickle

import pytest
import torch

import dist_c10d as dist
from support import processes
from support.errors import raises
from support.models import handle_from_state, reloaded, reloaded_program


class Holder(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group


def state_of(handle):
    return handle.__getstate__()[0]


COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda handle: pickle.loads(pickle.dumps(handle)),
    "save": lambda handle: reloaded(dist.jit.script(Holder(handle))).group,
}


def sum_of_ranks(group):
    x = torch.tensor(dist.get_rank())
    dist.all_reduce(x, group=group)
    return x.item()


def test_with_no_group_a_handle_tells_what_it_expects():
    handle = dist.ProcessGroup("tp", rank=1, size=4)
    assert (handle.name(), handle.rank(), handle.size()) == ("tp", 1, 4)


@pytest.mark.parametrize("method", ["rank", "size", "ranks", "barrier", "stats"])
def test_with_no_group_a_bare_handle_raises(method):
    with raises("GroupNotFound", "tp"):
        getattr(dist.ProcessGroup("tp"), method)()


@pytest.mark.parametrize(
    "arguments", [("",), ("x" * 256,), ("tp", 2, 2), ("tp", -2), ("tp", -1, 0), ("tp", 2**32, -1)]
)
def test_an_impossible_handle_is_refused(arguments):
    with raises("InvalidArgument"):
        dist.ProcessGroup(*arguments)


def test_a_handle_precedes_its_group_and_follows_its_name(backend):
    handle = dist.ProcessGroup("tp")

    def follow(rank):
        seen = []
        for ranks in ([0, 1, 2], [0, 1] if rank < 2 else [2]):
            dist.new_group(ranks, name="tp")
            seen.append((handle.size(), sum_of_ranks(handle)))
            dist.destroy_process_group("tp")
            with raises("GroupNotFound"):
                handle.size()
        return seen

    assert dist.run_local(follow, 3, backend) == [[(3, 3), (2, 1)]] * 2 + [[(3, 3), (1, 2)]]


@pytest.mark.parametrize("expectation", [{"rank": 1}, {"size": 2}, {"rank": 0, "size": 2}])
def test_another_rank_or_size_is_the_wrong_shard(expectation):
    def use(_rank):
        handle = dist.ProcessGroup("world", **expectation)
        for call in (handle.rank, handle.size, handle.barrier, lambda: sum_of_ranks(handle)):
            with raises("WrongShard", "world"):
                call()
        assert dist.ProcessGroup("world", rank=0, size=1).ranks() == [0]

    dist.run_local(use, 1)


def test_returned_handles_expect_nothing():
    def states(_rank):
        handles = [
            dist.new_group(name="a"),
            dist.new_mesh({"b": 2})["b"],
            dist.ProcessGroup("world", size=2).split(0, name="c"),
            dist.frontend().get_process_group_by_name("a"),
        ]
        return [state_of(handle) for handle in handles]

    assert dist.run_local(states, 2) == [[["a"], ["b"], ["c"], ["a"]]] * 2


@pytest.mark.parametrize("how", COPIES)
def test_a_copy_keeps_the_name_and_the_expectations(how):
    handle = COPIES[how](dist.ProcessGroup("tensor = parallel é", rank=2, size=3))
    assert (handle.name(), handle.rank(), handle.size()) == ("tensor = parallel é", 2, 3)


def test_the_state_is_a_list_of_strings_that_starts_with_the_name():
    assert state_of(dist.ProcessGroup("tp")) == ["tp"]
    assert state_of(dist.ProcessGroup("tp", 0, 2)) == ["tp", "v1", "rank=0", "size=2"]


def test_a_name_alone_is_a_valid_state():
    handle = handle_from_state("ProcessGroup", ["world"])
    assert dist.run_local(lambda _: sum_of_ranks(handle), 3) == [3, 3, 3]


@pytest.mark.parametrize(
    "state",
    [[], [""], ["tp", "rank=0"], ["tp", "v1", "rank=one"], ["tp", "v1", "rank=2", "size=2"]],
)
def test_a_malformed_state_is_refused(state):
    with raises("InvalidArgument"):
        handle_from_state("ProcessGroup", state)


def test_a_state_from_a_newer_format_says_so():
    with raises("InvalidArgument", "format 4", "newer"):
        handle_from_state("ProcessGroup", ["tp", "v4", "rank=0"])


def assert_is_inert(handle):
    assert (handle.rank(), handle.size()) == (-1, -1)
    assert (dist.get_rank(handle), dist.get_world_size(handle)) == (-1, -1)
    x, y = torch.ones(2), torch.zeros(2)
    assert dist.all_reduce(x, group=handle) is None
    dist.broadcast(x, 1, handle)
    dist.all_gather([y, y], x, handle)
    dist.all_to_all_single(y, x, group=handle)
    dist.reduce_scatter_tensor_coalesced([y], [x], group=handle)
    dist.barrier(handle)
    dist.send(x, 1, handle)
    assert dist.recv(y, 1, handle) == -1
    assert dist.irecv(y, 1, handle).wait()
    assert handle.allreduce([x]).wait()
    assert (x.tolist(), y.tolist()) == ([1, 1], [0, 0])
    for call in (dist.functional.all_reduce, dist.functional.copy_to_group):
        with pytest.raises(RuntimeError, match=r"\[dist_c10d:\w+\].*member"):
            call(x, group=handle)


@pytest.mark.parametrize("how", COPIES)
def test_a_non_member_gets_a_handle_that_is_and_stays_inert(how):
    def create(rank):
        handle = dist.new_group([1], name="tp")
        if rank == 0:
            with raises("GroupNotFound"):
                dist.get_rank("tp")
            dist.new_group([0], name="tp")
            assert_is_inert(handle)
            assert_is_inert(COPIES[how](handle))
            dist.destroy_process_group(handle)
        return dist.get_process_group_ranks("tp")

    assert dist.run_local(create, 2) == [[0], [1]]


def test_a_handle_shows_its_name_rank_and_size():
    assert repr(dist.ProcessGroup("tp", 1, 2)) == '<dist_c10d.ProcessGroup "tp": rank 1 of 2>'
    made_by_script = torch.classes.dist_c10d.ProcessGroup("a\nb\x1b\x9b")
    assert repr(made_by_script).endswith(r'"a\u000ab\u001b\u009b": any rank of any size>')
    live = dist.run_local(lambda _: repr(dist.ProcessGroup("world")), 2)
    assert live == [f'<dist_c10d.ProcessGroup "world": rank {rank} of 2>' for rank in range(2)]


def test_users_text_is_escaped_in_errors(tmp_path):
    text = "a\nb\x1b[2J"
    for attempt in (
        lambda: dist.get_rank(text),
        lambda: dist.load(tmp_path / text),
        lambda: dist.FileStore(f"{tmp_path}/{text}/store"),
        lambda: dist.init_process_group(text),
        lambda: dist.batch_isend_irecv([dist.P2POp(text, torch.ones(1), 0)]),
    ):
        with pytest.raises(RuntimeError, match=r"a\\u000ab\\u001b") as caught:
            attempt()
        assert "a\n" not in str(caught.value) and "\x1b" not in str(caught.value)


class OfASet(torch.nn.Module):
    def __init__(self, shard_set):
        super().__init__()
        self.group = dist.ProcessGroup("tp", size=2, shard_set=shard_set)

    def forward(self, x):
        return dist.functional.reduce_from_group(x, self.group)


def mix_shard_sets(rank):
    x = torch.ones(1)
    for saved in (
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: reloaded(dist.jit.script(module)),
        lambda module: reloaded(dist.jit.trace(module, x, check_trace=False)),
        lambda module: reloaded_program(torch.export.export(module, (x,))),
    ):
        dist.new_group(name="tp")
        first, second = saved(OfASet(2**62)), saved(OfASet(7))
        assert first(x).item() == 2
        with raises("WrongShard", "different models or plans", "shard set 7"):
            [first, second][rank](x)
        dist.destroy_process_group("tp")


def test_shards_of_two_sets_cannot_share_a_call():
    processes.run(mix_shard_sets, 2)
