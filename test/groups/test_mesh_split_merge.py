"""Groups that are derived from other groups."""

import pytest
import torch

import dist_c10d as dist
from support.errors import raises

WORLD = dist.ProcessGroup("world")


def members(group):
    """The group's global ranks, confirmed by the members themselves."""
    gathered = dist.functional.all_gather(torch.tensor([dist.get_rank()]), group=group)
    assert gathered.tolist() == group.ranks()
    return group.ranks()


def test_a_mesh_is_row_major_in_the_order_given(backend):
    def create(_rank):
        mesh = dist.new_mesh({"tp": 2, "unit": 1, "dp": 3})
        assert all(group.name() == axis for axis, group in mesh.items())
        return {axis: members(group) for axis, group in mesh.items()}

    assert dist.run_local(create, 6, backend) == [
        {
            "tp": [column, 3 + column],
            "unit": [3 * row + column],
            "dp": [3 * row + c for c in range(3)],
        }
        for row in range(2)
        for column in range(3)
    ]


@pytest.mark.parametrize(
    "axes",
    [{}, {"dp": 3}, {"dp": 2, "tp": 2}, {"dp": -1, "tp": -2}, {"dp": 2, "world": 1}],
    ids=str,
)
def test_a_bad_mesh_creates_nothing(axes):
    def create(_rank):
        with raises("InvalidArgument"):
            dist.new_mesh(axes)
        return members(dist.new_mesh({"dp": 2})["dp"])

    assert dist.run_local(create, 2) == [[0, 1]] * 2


def test_split_groups_by_colour_and_orders_by_key_then_rank(backend):
    colours, keys = [7, 0, 7, -1, 7], [1, 0, 1, 0, -5]

    def split(rank):
        group = WORLD.split(colours[rank], keys[rank], "part")
        if group.size() < 0:
            return None
        x = torch.tensor([rank, rank])
        dist.broadcast(x[:1], group=group, group_src=0)
        dist.broadcast(x[1:], max(group.ranks()[-2:]), "part")
        return members(group), x.tolist()

    sevens = ([4, 0, 2], [4, 2])
    assert dist.run_local(split, 5, backend) == [sevens, ([1], [1, 1]), sevens, None, sevens]


def test_a_split_of_a_split_speaks_in_global_ranks(backend):
    def split(rank):
        half = WORLD.split(rank % 2, -rank)
        return members(half), members(half.split(min(half.rank(), 1)))

    assert dist.run_local(split, 5, backend) == [
        ([4, 2, 0], [2, 0]),
        ([3, 1], [1]),
        ([4, 2, 0], [2, 0]),
        ([3, 1], [3]),
        ([4, 2, 0], [4]),
    ]


def test_a_group_is_split_again_and_again():
    def split(_rank):
        groups = [WORLD.split(0) for _ in range(3)]
        assert all(members(group) == [0, 1] for group in groups)
        return len({group.name() for group in groups})

    assert dist.run_local(split, 2) == [3, 3]


def test_merge_joins_disjoint_groups_in_global_rank_order(backend):
    def merge(rank):
        part = WORLD.split([0, -1, 1, 0, 1][rank], -rank)
        if rank == 1:
            return None
        seen = []
        for _ in range(2):
            seen.append(members(part.merge("both", 4)))
            dist.destroy_process_group("both")
        return seen, members(part)

    twice = [[0, 2, 3, 4]] * 2
    first, second = (twice, [3, 0]), (twice, [4, 2])
    assert dist.run_local(merge, 5, backend) == [first, None, second, first, second]


@pytest.mark.parametrize(("name", "size"), [("both", 1), ("both", 3), ("world", 2), ("", 2)])
def test_a_bad_merge_is_refused(name, size):
    def merge(_rank):
        with raises("InvalidArgument"):
            WORLD.merge(name, size)
        return members(WORLD)

    assert dist.run_local(merge, 2) == [[0, 1]] * 2
