"""A .pt2 runs where it belongs, and says so where it does not, in Python and in C++."""

import io
import json
import os
import signal
import subprocess
import threading

import pytest
import torch
import warm_ranks

import dist_c10d as dist
from dist_c10d import functional
from support import processes
from support.cpp_ranks import CppRank, input_of
from support.errors import raises
from support.models import RowParallel, edited

pytestmark = pytest.mark.deadline(600)

WEIGHT = torch.arange(8.0).view(4, 2)
# How C++ spells the types WrongShard and PeerLost.
WRONG_SHARD, PEER_LOST = "ErrorOf<(dist_c10d::ErrorKind)2>", "ErrorOf<(dist_c10d::ErrorKind)5>"

IS_OLD_TORCH = torch.__version__ < "2.14"
ONLY_PRINTS_ERRORS = torch.__version__ < "2.13"
if_decomposed_saves = pytest.mark.skipif(IS_OLD_TORCH, reason="torch cannot save an unused result")


class Shard(torch.nn.Module):
    def __init__(self, rank):
        super().__init__()
        self.tp = dist.ProcessGroup("tp", rank=rank, size=2)
        self.weight = torch.nn.Parameter(WEIGHT.chunk(2)[rank].clone())

    def forward(self, x):
        own, peer = x.chunk(self.tp.size())[self.tp.rank()], 1 - self.tp.rank()
        product = functional.reduce_from_group(own @ self.weight, self.tp)
        largest, inbox = x + 1, torch.empty(4)
        dist.all_reduce(largest, "max", self.tp)
        dist.barrier(self.tp)
        if peer == 0:
            dist.send(x, 0, self.tp)
        dist.recv(inbox, peer, self.tp)
        if peer == 1:
            dist.send(x, 1, self.tp)
        to_first = (x < 3).sum()
        rows, counts = functional.exchange(x, torch.stack([to_first, 4 - to_first]), self.tp)
        return product, largest, inbox, rows * 2, counts


def expected(rank):
    product = torch.tensor([0.0, 1, 12, 13]) @ WEIGHT
    rows = [[0, 2, 4], [6, 20, 22, 24, 26]][rank]
    counts = [[3, 0], [1, 4]][rank]
    return [product.tolist(), [11, 12, 13, 14], input_of(1 - rank).tolist(), rows, counts]


class OnNames(torch.nn.Module):
    """On a bare name, and on the ops of torch.distributed."""

    def forward(self, x):
        gathered = x.new_empty(8)
        torch.distributed.all_gather_into_tensor(gathered, x + 1)
        return functional.all_reduce(x * 2, group="tp") + 1, gathered


def make_files(_rank, folder):
    """In one process, with no group of ours."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.package(Shard(0), (input_of(0),), folder / "package0.pt2", metadata={"answer": "42"})
    for rank in range(2):
        program = torch.export.export(Shard(rank), (input_of(0),))
        torch.export.save(program, folder / f"program{rank}.pt2")
        if not IS_OLD_TORCH:
            torch.export.save(program.run_decompositions(), folder / f"decomposed{rank}.pt2")
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "package1.pt2"))
    dist.jit.script(RowParallel(1)).save(folder / "script.pt")
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    program = torch.export.export(OnNames(), (input_of(0),))
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "names.pt2"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    with processes.Job(1) as job:
        job.start(0, make_files, folder).result(within=580)
    return folder


ranks = warm_ranks.fixture(3, warm_ranks.initialise)

KINDS = ["package", "program", pytest.param("decomposed", marks=if_decomposed_saves)]


def torch_load(path):
    import torch._inductor.codecache  # The loader of torch 2.10 forgets to.

    is_package = path.name.startswith("package")
    return (
        torch._inductor.aoti_load_package(path) if is_package else torch.export.load(path).module()
    )


LOADERS = {"ours": dist.load, "torch": torch_load}


def regroup(rank, members, name="tp"):
    """Says whether this rank is a member."""
    dist.barrier()
    dist.destroy_process_group(name)
    dist.new_group(members, name=name)
    return rank in members


def outputs(model, rank):
    return [output.tolist() for output in model(input_of(rank))]


def wrong_shard(kind, loader, *words):
    if ONLY_PRINTS_ERRORS and (kind, loader) == ("package", "torch"):
        return pytest.raises(RuntimeError, match="API call failed")
    return raises("WrongShard", *words)


def run_then_shrink(rank, folder, kind, loader):
    if regroup(rank, [0, 1]):
        model = LOADERS[loader](folder / f"{kind}{rank}.pt2")
        assert outputs(model, rank) == expected(rank)
        dist.ProcessGroup("tp").rebuild()
        assert outputs(model, rank) == expected(rank)
    if rank == 0:
        dist.ProcessGroup("tp").shrink([1])
        with wrong_shard(kind, loader, "rank 0 of 2", "rank 0 of 1"):
            outputs(model, rank)


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("kind", KINDS)
def test_python_runs_it_until_its_group_shrinks(ranks, folder, kind, loader):
    ranks.check(run_then_shrink, folder, kind, loader)


# Which rank's file each rank is given, and the ranks for which that is the wrong one.
MISUSES = {
    "the same file on both": ([0, 0], [1]),
    "swapped": ([1, 0], [0, 1]),
    "on one rank": ([0], [0]),
    "on three ranks": ([0, 1, 1], [0, 1, 2]),
}


def misuse(rank, folder, kind, loader, files, wrong):
    if regroup(rank, range(len(files))) and rank in wrong:
        path = folder / f"{kind}{files[rank]}.pt2"
        with wrong_shard(kind, loader, f"expects rank {files[rank]} of 2"):
            dist.load(path) if loader == "ours" else outputs(torch_load(path), rank)


@pytest.mark.parametrize("how", MISUSES)
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("kind", KINDS)
def test_python_refuses_the_wrong_shard(ranks, folder, kind, loader, how):
    ranks.check(misuse, folder, kind, loader, *MISUSES[how])


def rename(rank, folder, kind):
    regroup(rank, [rank])
    if regroup(rank, [0, 1], "other"):
        path = folder / f"{kind}{rank}.pt2"
        with raises("GroupNotFound", str(path), '"absent"', '"other"'):
            dist.load(path, {"tp": "absent"})
        for source in (path, io.BytesIO(path.read_bytes())):
            assert outputs(dist.load(source, {"tp": "other"}), rank) == expected(rank)


@pytest.mark.parametrize("kind", KINDS)
def test_groups_are_renamed(ranks, folder, kind):
    ranks.check(rename, folder, kind)


def test_a_package_runs_on_the_threads_of_run_local(folder):
    def serve(rank):
        dist.new_group(name="tp")
        model = dist.load(folder / f"package{rank}.pt2")
        return outputs(model, rank), model.metadata.get("answer")

    assert dist.run_local(serve, 2) == [(expected(0), "42"), (expected(1), None)]


def test_threads_that_load_at_once_get_their_own_packages(folder):
    def load(rank):
        dist.new_group(name="tp")
        answers = set()
        for _ in range(40):
            dist.barrier()
            answers.add(dist.load(folder / f"package{rank}.pt2").metadata.get("answer"))
        return answers

    assert dist.run_local(load, 2) == [{"42"}, {None}]


def interrupt_a_package(rank, folder):
    if regroup(rank, [0, 1]) and rank == 0:
        model = dist.load(folder / "package0.pt2")
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
            model(input_of(0))


def test_ctrl_c_reaches_a_package_that_waits(ranks, folder):
    ranks.check(interrupt_a_package, folder)


def with_metadata(**changes):
    def edit(name, data):
        is_metadata = name.endswith("_metadata.json")
        return json.dumps(json.loads(data) | changes) if is_metadata else data

    return lambda archive: edited(archive, edit)


def flip_a_bit(archive):
    damaged = bytearray(archive)
    damaged[archive.index(b"\x7fELF") + 1000] ^= 1
    return damaged


BAD_PACKAGES = {
    "truncated": (lambda archive: archive[:-100], "InvalidArgument", "truncated"),
    "damaged": (flip_a_bit, "InvalidArgument", "checksum"),
    "for a device": (with_metadata(AOTI_DEVICE_KEY="xpu"), "Unavailable", "compiled for xpu"),
    "for a machine": (with_metadata(AOTI_MACHINE="s390x"), "Unavailable", "compiled for s390x"),
    "for instructions": (with_metadata(AOTI_CPU_ISA="AMX_FUTURE"), "Unavailable", "amx_future"),
    "for a compiler's choice": (
        with_metadata(**{"dist_c10d.cpu_features": "avx4096"}),
        "Unavailable",
        "avx4096",
    ),
}


@pytest.mark.parametrize("fault", BAD_PACKAGES)
def test_a_bad_package_is_described(folder, tmp_path, fault):
    spoil, kind, words = BAD_PACKAGES[fault]
    path = tmp_path / "bad.pt2"
    path.write_bytes(spoil((folder / "package0.pt2").read_bytes()))

    def load(rank):
        dist.new_group(name="tp")
        if rank == 0:
            with raises(kind, str(path), words):
                dist.load(path)

    dist.run_local(load, 2)


def on_cpp_ranks(job, loader, paths, *arguments):
    return [
        CppRank(job, rank, loader, path, *arguments, name="package_rank")
        for rank, path in enumerate(paths)
    ]


def packages(folder, files=(0, 1)):
    return [folder / f"package{rank}.pt2" for rank in files]


@pytest.mark.parametrize("arguments", [["ours"], ["torch"], ["ours", "rename"]], ids=" ".join)
def test_cpp_runs_it(folder, arguments):
    with processes.Job(2) as job:
        ranks = on_cpp_ranks(job, arguments[0], packages(folder), *arguments[1:])
        assert [rank.tensors() for rank in ranks] == [expected(0), expected(1)]


def assert_wrong_shard(error, loader):
    assert "[dist_c10d:WrongShard]" in error
    assert (WRONG_SHARD in error) == (loader == "ours")


# The check is the one that Python's test puts through every misuse.
@pytest.mark.parametrize("loader", LOADERS)
def test_cpp_refuses_the_wrong_shard(folder, loader):
    files, wrong = MISUSES["the same file on both"]
    with processes.Job(len(files)) as job:
        for rank, process in enumerate(on_cpp_ranks(job, loader, packages(folder, files))):
            if rank in wrong:
                assert_wrong_shard(process.error(), loader)
            else:
                assert "[dist_c10d:PeerLost]" in process.error()
                assert (PEER_LOST in process.error()) == (loader == "ours")


@pytest.mark.parametrize("loader", LOADERS)
def test_cpp_refuses_to_carry_on_after_a_shrink(folder, loader):
    with processes.Job(2) as job:
        first, second = on_cpp_ranks(job, loader, packages(folder), "shrink")
        assert second.tensors() == expected(1)
        assert_wrong_shard(first.error(), loader)


@pytest.mark.parametrize("loader", LOADERS)
def test_torchs_own_ops_find_our_groups(folder, loader):
    summed = (input_of(0) + input_of(1)) * 2 + 1
    gathered = torch.cat([input_of(0), input_of(1)]) + 1
    with processes.Job(2) as job:
        for rank in on_cpp_ranks(job, loader, [folder / "names.pt2"] * 2):
            assert rank.tensors() == [summed.tolist(), gathered.tolist()]


@pytest.mark.skipif(ONLY_PRINTS_ERRORS, reason="torch only prints the error's text")
def test_an_error_from_torchs_own_ops_keeps_its_type(folder):
    with processes.Job(1) as job:
        (alone,) = on_cpp_ranks(job, "ours", [folder / "names.pt2"])
        assert "ErrorOf<(dist_c10d::ErrorKind)0>: [dist_c10d:InvalidArgument]" in alone.error()


@pytest.mark.parametrize(
    ("file", "words"),
    [("script.pt", "a TorchScript model"), ("program0.pt2", "an exported program")],
)
def test_cpp_says_what_a_wrong_kind_of_file_is(folder, file, words):
    with processes.Job(1) as job:
        (alone,) = on_cpp_ranks(job, "ours", [folder / file])
        assert words in alone.error()


def test_cpp_load_points_to_load_package(folder):
    with processes.Job(2) as job:
        for rank in [CppRank(job, r, "script", path) for r, path in enumerate(packages(folder))]:
            assert "an AOTInductor package" in rank.error()
            assert "load_package" in rank.error()


def inspect(path):
    command = ["dist-c10d", "inspect", path]
    return subprocess.run(command, capture_output=True, text=True, timeout=60)


@pytest.mark.parametrize(
    ("file", "kind"),
    [
        ("script.pt", "a TorchScript model"),
        ("program1.pt2", "an exported program"),
        pytest.param("decomposed1.pt2", "an exported program", marks=if_decomposed_saves),
        ("package1.pt2", "an AOTInductor package"),
    ],
)
def test_inspect_lists_the_groups(folder, file, kind):
    said = inspect(folder / file).stdout
    assert said == f'{folder / file} is {kind}, and expects\n  "tp": rank 1 of 2\n'


def test_inspect_escapes_a_path_and_a_name(tmp_path):
    dist.jit.script(RowParallel(1, group="a\nb\x1b")).save(tmp_path / "c\nd.pt")
    first, second = inspect(tmp_path / "c\nd.pt").stdout.splitlines()
    assert "c\\u000ad.pt" in first
    assert second == '  "a\\u000ab\\u001b": rank 1 of 2'


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    dist.jit.script(RowParallel(0, 1, "world")).save(tmp_path / "model.pt")
    assert "rank 0 of 1" in inspect("~/model.pt").stdout

    def use(_rank):
        dist.load("~/model.pt")
        dist.dump_trace("~/trace.json")
        dist.FileStore("~/store").set("key", "value")

    dist.run_local(use, 1)
    assert {"trace.json", "store"} <= {path.name for path in tmp_path.iterdir()}


def test_inspect_names_a_missing_file(tmp_path):
    result = inspect(tmp_path / "absent.pt2")
    assert result.returncode == 1
    assert "absent.pt2" in result.stderr and "no such file" in result.stderr
