"""A package gives the right value for its inputs, or refuses them, under any loader."""

import io
import zipfile

import pytest
import torch
import warm_ranks
from torch.testing import assert_close

import dist_c10d as dist
from support import processes
from support.cpp_ranks import CppRank
from support.errors import raises

pytestmark = pytest.mark.deadline(600)


class Model(torch.nn.Module):
    def forward(self, x, rows, cache, scale: int):
        cache.add_(rows[:, :2])
        return x * scale + 1, rows.sum(1) + cache.sum(1)


def inputs(rows=4):
    values = torch.arange(5.0 * rows)
    return {
        "x": torch.arange(6.0).view(2, 3),
        "rows": values.view(rows, 5),
        "cache": values[: 2 * rows].view(rows, 2).clone(),
        "scale": 3,
    }


def make_files(_rank, folder):
    rows = torch.export.Dim("rows", min=3, max=9)
    example, shapes = tuple(inputs().values()), (None, {0: rows}, {0: rows}, None)
    dist.package(Model(), example, folder / "ours.pt2", dynamic_shapes=shapes)
    # As 0.2.0 made them, with no description of their inputs.
    program = torch.export.export(Model(), example, dynamic_shapes=shapes)
    torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "plain.pt2"))


# It keeps compiled code, and the imports that it needs, out of pytest's own process.
process = warm_ranks.fixture(1, int)


@pytest.fixture(scope="module")
def folder(process, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packages")
    process.check(make_files, folder)
    return folder


BAD_INPUTS = [
    ({"x": torch.ones(2, 3, dtype=torch.float64)}, "must be Float, not Double"),
    ({"x": torch.ones(2, 3, dtype=torch.int32)}, "must be Float, not Int"),
    ({"x": torch.ones(3, 3)}, "dimension 0 must be 2"),
    ({"x": torch.ones(0, 3)}, "dimension 0 must be 2"),
    ({"x": torch.ones(6)}, "must have 2 dimensions"),
    ({"x": torch.ones(2, 3, device="meta")}, "must be on cpu"),
    ({"rows": torch.ones(4)}, "must have 2 dimensions"),
    (inputs(2), "at least 3"),
    (inputs(10), "at most 9"),
]
VIEWS = [
    lambda x: x.t().contiguous().t(),
    lambda x: x.repeat_interleave(2, 1)[:, ::2],
    lambda x: torch.complex(x, -x).conj().imag,
]


def assert_right(model, given):
    expected = {name: x.clone() if torch.is_tensor(x) else x for name, x in given.items()}
    assert_close(model(*given.values()), Model()(**expected))
    assert_close(given["cache"], expected["cache"])


def refuse_bad_inputs(model, also=()):
    for change, words in [*BAD_INPUTS, *also]:
        given = inputs() | change
        with raises("InvalidArgument", words):
            model(*given.values())
        assert torch.equal(given["cache"], (inputs() | change)["cache"])
    for rows in (3, 9):
        assert_right(model, inputs(rows))


UNEQUAL_ROWS = ({"cache": torch.ones(5, 2)}, "dimension 0 must be 4")


def with_our_loader(_rank, path):
    model = dist.load(path)
    built_in = ({"scale": 4}, "compiled with 3")
    says_more = path.stem == "ours" or torch.__version__ >= "2.14"
    refuse_bad_inputs(model, [UNEQUAL_ROWS] * says_more + [built_in] * (path.stem == "ours"))
    for view in VIEWS:
        assert_right(model, {k: view(x) if torch.is_tensor(x) else x for k, x in inputs().items()})
    assert_right(model, inputs() | {"x": torch.arange(3.0).expand(2, 3)})
    # The model writes to one input, and so to another that had to be copied.
    given = inputs(3)
    given["x"] = given["cache"].t()
    expected = given["cache"] + given["rows"][:, :2]
    model(*given.values())
    assert_close(given["cache"], expected)


@pytest.mark.parametrize("file", ["ours.pt2", "plain.pt2"])
def test_our_loader_refuses_bad_inputs_and_copies_views(process, folder, file):
    process.check(with_our_loader, folder / file)


def with_torchs_loader(_rank, path):
    import torch._inductor.codecache  # The loader of torch 2.10 forgets to.

    views = [({"x": view(inputs()["x"])}, "must have the strides") for view in VIEWS]
    refuse_bad_inputs(torch._inductor.aoti_load_package(path), [UNEQUAL_ROWS, *views])


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch only prints the error's text")
def test_torchs_loader_refuses_them_too(process, folder):
    process.check(with_torchs_loader, folder / "ours.pt2")


def test_nothing_runs_before_the_check(folder):
    with zipfile.ZipFile(folder / "ours.pt2") as archive:
        (name,) = (name for name in archive.namelist() if name.endswith("wrapper.cpp"))
        body = archive.read(name).decode().partition("AOTInductorModel::run_impl")[2]
    assert 0 < body.index("proxy_executor_call_function") < body.index("cpp_fused")


def test_cpp_counts_the_inputs(folder):
    with processes.Job(1) as job:
        rank = CppRank(job, 0, "ours", folder / "ours.pt2", name="package_rank")
        assert "takes 3 tensors, not 1" in rank.error()


def with_models_named(path, names):
    file = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(file, "w") as copy:
        for record in source.namelist():
            for renamed in {record.replace("/model/", f"/{name}/") for name in names}:
                copy.writestr(renamed, source.read(record))
    return io.BytesIO(file.getvalue())


def open_by_name(_rank, path):
    assert_right(dist.load(with_models_named(path, ["encoder"])), inputs())
    several = ["encoder", "decoder"]
    assert_right(dist.load(with_models_named(path, several), model_name="decoder"), inputs())
    with raises("InvalidArgument", "model_name"):
        dist.load(with_models_named(path, several))
    with raises("InvalidArgument", "decoder, encoder"):
        dist.load(with_models_named(path, several), model_name="other")


def test_a_package_opens_whatever_its_model_is_called(process, folder):
    process.check(open_by_name, folder / "ours.pt2")
