"""Modules that hold groups are copied, saved and loaded, whether or not the groups exist."""

import copy
import io
import pickle
import random
from pathlib import Path

import pytest
import torch

import dist_c10d as dist
from support import processes
from support.errors import raises
from support.models import (
    RowParallel,
    assert_is_the_whole_layer,
    edited,
    frozen,
    reloaded,
    to_bytes,
)

COPIES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "script, deepcopy": lambda module: copy.deepcopy(dist.jit.script(module)),
    "script, save": lambda module: reloaded(dist.jit.script(module)),
    "freeze, save": lambda module: reloaded(frozen(module)),
}


def with_group(name, fn):
    def run(rank):
        dist.new_group(name=name)
        return fn(rank)

    return run


@pytest.fixture(params=[dist.jit.script, frozen], ids=["scripted", "frozen"])
def shards(request, tmp_path):
    """Two files, saved with no live group."""
    paths = [tmp_path / f"shard{rank}.pt" for rank in range(2)]
    for rank, path in enumerate(paths):
        dist.jit.save(request.param(RowParallel(rank)), path)
    return paths


@pytest.mark.parametrize("how", COPIES)
def test_a_module_is_copied_with_no_live_group(how):
    copies = [COPIES[how](RowParallel(rank)) for rank in range(2)]
    dist.run_local(with_group("tp", lambda rank: assert_is_the_whole_layer(copies[rank])), 2)


def copy_while_live(rank):
    dist.new_group(name="tp")
    for make_copy in COPIES.values():
        assert_is_the_whole_layer(make_copy(RowParallel(rank)))


def test_a_module_is_copied_with_a_live_group(backend):
    processes.run(copy_while_live, 2, backend)


def serve(rank, paths):
    dist.new_group(name="tp")
    with raises("WrongShard", "tp"):
        dist.load(paths[1 - rank])
    with raises("WrongShard", "tp"):
        dist.jit.load(paths[1 - rank])(torch.ones(6))
    assert_is_the_whole_layer(dist.load(paths[rank]))


def test_processes_serve_their_own_shards_and_refuse_each_others(shards, backend):
    processes.run(serve, 2, backend, shards)


def test_a_shard_for_another_number_of_ranks_is_refused(shards):
    with raises("WrongShard", "tp"):
        dist.run_local(with_group("tp", lambda _: dist.load(shards[0])), 1)


def test_a_missing_group_is_found_by_load_which_lists_the_live_ones(shards):
    with raises("GroupNotFound", '"tp"', "pipeline", "world"):
        dist.run_local(with_group("pipeline", lambda rank: dist.load(shards[rank])), 2)


def count_resources():
    return [len(list(Path("/proc/self", kind).iterdir())) for kind in ("fd", "task")]


def load_plainly(_rank, path):
    before = count_resources()
    model = dist.jit.load(path)
    assert count_resources() == before
    assert not dist.is_initialized()
    with raises("GroupNotFound", "tp"):
        model(torch.ones(6))


def test_plain_loading_opens_and_creates_nothing(shards):
    with processes.Job(1) as job:
        job.start(0, load_plainly, shards[0]).result()


def test_load_renames_handles_in_that_copy_alone(shards):
    def load_twice(rank):
        names = ["tp.1", "tp.2"]
        groups = [dist.new_group(name=name) for name in names]
        first, second = (dist.load(shards[rank], {"tp": name}) for name in names)
        for model in (first, second, second, reloaded(second)):
            assert_is_the_whole_layer(model)
        with raises("WrongShard"):
            dist.load(shards[1 - rank], {"tp": "tp.1"})
        with raises("GroupNotFound"):
            dist.jit.load(shards[rank])(torch.ones(6))
        return [group.stats()["calls"] for group in groups]

    assert dist.run_local(load_twice, 2) == [[1, 3]] * 2


class Nested(torch.nn.Module):
    stages: list[dist.ProcessGroup]
    by_role: dict[str, dist.ProcessGroup]

    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList([RowParallel(0, 1, "inner")])
        self.stages = [dist.ProcessGroup("a"), dist.ProcessGroup("b")]
        self.by_role = {"role": dist.ProcessGroup("c")}

    def forward(self) -> list[str]:
        dist.barrier("a")
        names = [stage.name() for stage in self.stages]
        return names + [self.by_role["role"].name(), self.layers[0].tp.name()]  # noqa: RUF005


def test_load_reaches_handles_in_containers_and_strings_in_calls():
    archive = to_bytes(dist.jit.script(Nested()))
    renames = {"a": "b", "b": "a", "c": "world", "inner": "world"}

    def load(_rank):
        a, b = (dist.new_group(name=name) for name in "ab")
        with raises("GroupNotFound", '"c"'):
            dist.load(io.BytesIO(archive), {"inner": "world"})
        names = dist.load(io.BytesIO(archive), renames)()
        return names, a.stats()["calls"], b.stats()["calls"]

    assert dist.run_local(load, 1) == [(["b", "a", "world", "world"], 0, 1)]


def test_a_model_without_groups_loads_without_them(tmp_path):
    layer = torch.nn.Linear(2, 2)
    dist.jit.script(layer).save(tmp_path / "plain.pt")
    assert torch.equal(dist.load(tmp_path / "plain.pt").weight, layer.weight)


def state_dict_file(_archive):
    file = io.BytesIO()
    torch.save(RowParallel(0).state_dict(), file)
    return file.getvalue()


BAD_FILES = {
    "empty": lambda _: b"",
    "noise": lambda _: random.Random(0).randbytes(4096),
    "truncated": lambda archive: archive[: len(archive) // 2],
    "state dict": state_dict_file,
    "half a pickle": lambda archive: edited(
        archive, lambda name, data: data[: len(data) // 2] if name.endswith("data.pkl") else data
    ),
}


@pytest.mark.parametrize("fault", [*BAD_FILES, "missing", "folder"])
def test_a_corrupt_or_foreign_file_is_named(fault, tmp_path):
    good, bad = tmp_path / "good.pt", tmp_path / "bad.pt"
    dist.jit.script(RowParallel(0, 1, "world")).save(good)
    if fault in BAD_FILES:
        bad.write_bytes(BAD_FILES[fault](good.read_bytes()))
    elif fault == "folder":
        bad.mkdir()

    def load(_rank):
        with raises("InvalidArgument", str(bad)):
            dist.load(bad)
        assert_is_the_whole_layer(dist.load(good))

    dist.run_local(load, 1)


@pytest.mark.parametrize("archiver", ["torch", "zipfile"])
def test_a_flipped_bit_in_a_weight_is_found(archiver, tmp_path):
    layer = torch.nn.Linear(300, 300)  # It is verified in more than one piece.
    archive = to_bytes(dist.jit.script(layer))
    if archiver == "zipfile":
        archive = edited(archive, lambda _name, data: data)
    assert torch.equal(dist.load(io.BytesIO(archive)).weight, layer.weight)

    damaged = bytearray(archive)
    damaged[archive.index(layer.weight[-1].detach().numpy().tobytes())] ^= 1
    (tmp_path / "damaged.pt").write_bytes(damaged)
    for source in (tmp_path / "damaged.pt", io.BytesIO(damaged)):
        with raises("InvalidArgument", "data/0", "checksum"):
            dist.load(source)


def test_damage_anywhere_is_refused_or_harmless():
    layer = torch.nn.Linear(4, 4)
    archive = to_bytes(dist.jit.script(layer))
    rng, x = random.Random(0), torch.ones(4)
    refused = 0
    for _ in range(400):
        damaged = bytearray(archive)
        damaged[rng.randrange(len(damaged))] ^= 1 << rng.randrange(8)
        try:
            model = dist.load(io.BytesIO(damaged))
        except RuntimeError as error:
            assert dist.error_kind(error) == "InvalidArgument"
            refused += 1
        else:
            assert torch.equal(model(x), layer(x))
    assert refused > 100


class OnBareNames(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.group, self.label = "tp", "tp"

    def forward(self, x):
        y = x.clone()
        dist.frontend().all_reduce(y, "sum", "tp")
        by_constant = dist.functional.all_reduce(x, group="tp")
        by_attribute = dist.functional.all_reduce(x, group=self.group)
        return torch.cat([y, by_constant, by_attribute, dist.functional.all_reduce(x)]), self.label


def test_bare_names_are_renamed_too(tmp_path):
    dist.jit.script(torch.nn.Sequential(OnBareNames())).save(tmp_path / "names.pt")

    def serve(rank):
        dist.new_group([rank], name="tp")
        sums, label = dist.load(tmp_path / "names.pt", {"tp": "world", "world": "tp"})(
            torch.ones(1)
        )
        return sums.tolist(), label

    assert dist.run_local(serve, 2) == [([2, 2, 2, 1], "tp")] * 2
