"""Models that call torch.distributed are saved as they are, and run from a host as it is."""

import subprocess

import as_they_are
import pytest
import torch
from as_they_are import CASES, SCRIPTABLE

import dist_c10d as dist
from support import processes

pytestmark = pytest.mark.deadline(600)

SAVED_WITH, RUN_WITH = 0, 1


class Together(torch.nn.Module):
    """Compiling takes a while, so one package has all the cases."""

    def __init__(self, cases):
        super().__init__()
        self.models = torch.nn.ModuleList(model for model, _, _ in cases)
        self.counts = [len(inputs) for _, inputs, _ in cases]

    def forward(self, *inputs):
        rest = iter(inputs)
        pairs = zip(self.models, self.counts, strict=True)
        return [model(*(next(rest) for _ in range(count))) for model, count in pairs]


def save_all(rank, folder, way):
    torch.distributed.init_process_group("gloo")
    names = SCRIPTABLE if way == "script" else list(CASES)
    cases = {name: CASES[name](rank, SAVED_WITH) for name in names}
    later = {name: CASES[name](rank, RUN_WITH)[1:] for name in names}
    if way == "package":
        inputs = [x for _, each, _ in cases.values() for x in each]
        dist.package(Together(list(cases.values())), tuple(inputs), folder / f"all{rank}.pt2")
        later = {
            "all": ([x for each, _ in later.values() for x in each], [y for _, y in later.values()])
        }
    for name, (model, inputs, _) in cases.items():
        if way == "script":
            dist.jit.script(model).save(folder / f"{name}{rank}.pt")
        elif way == "trace":
            dist.jit.trace(model, tuple(inputs)).save(folder / f"{name}{rank}.pt")
        elif way == "export":
            torch.export.save(dist.export(model, tuple(inputs)), folder / f"{name}{rank}.pt2")
    for name, (inputs, _) in later.items():
        torch.save(tuple(inputs), folder / f"{name}{rank}.inputs")
    # The model is as it was, and so is torch.
    model, inputs, expected = CASES["reductions"](rank, RUN_WITH)
    torch.testing.assert_close(model(*inputs), expected)
    assert as_they_are.all_reduce is torch.distributed.distributed_c10d.all_reduce
    return {
        name: torch.utils._pytree.tree_map(torch.Tensor.tolist, y) for name, (_, y) in later.items()
    }


def saved(folder, way):
    """What each rank's files should give, by name."""
    with processes.Job(2) as job:
        job.start_all(save_all, folder, way)
        return job.results(within=550)


def launch(*arguments):
    command = ["dist-c10d", "launch", "-n", "2", "--preload", "--", "plain_host", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=100)


def assert_close(seen, expected, name):
    for x, y in zip(
        *(([seen], [expected]) if torch.is_tensor(seen) else (seen, expected)), strict=True
    ):
        torch.testing.assert_close(
            x.detach(), torch.tensor(y), atol=1e-4, rtol=1e-4, msg=lambda text: f"{name}: {text}"
        )


@pytest.mark.parametrize("way", ["script", "trace", "package"])
def test_a_plain_cpp_host_gets_the_values_of_one_process(way, tmp_path):
    expected = saved(tmp_path, way)
    suffix = "pt2" if way == "package" else "pt"
    files = {
        name: [tmp_path / f"{name}%.{end}" for end in (suffix, "inputs", "out")]
        for name in expected[0]
    }
    result = launch(*[file for each in files.values() for file in each])
    assert result.returncode == 0, result.stderr
    for rank, by_name in enumerate(expected):
        for name, values in by_name.items():
            seen = torch.load(tmp_path / f"{name}{rank}.out", weights_only=False)
            assert_close(seen, values, name)

    model, *rest = next(iter(files.values()))
    result = launch(str(model).replace("%", "0"), *rest)
    assert result.returncode != 0
    assert "[dist_c10d:WrongShard]" in result.stderr
    if way != "package":
        check_in_python(tmp_path, suffix, expected)


def load_each(rank, folder, suffix, expected):
    for name, values in expected[rank].items():
        model = dist.load(folder / f"{name}{rank}.{suffix}", create_groups=True)
        assert_close(model(*torch.load(folder / f"{name}{rank}.inputs")), values, name)
        with pytest.raises(torch.distributed.DistError, match="WrongShard"):
            dist.load(folder / f"{name}{1 - rank}.{suffix}")
    assert not torch.distributed.is_initialized()
    assert dist.get_process_group_ranks("pair") == [0, 1]
    dist.destroy_process_group()


def check_in_python(folder, suffix, expected):
    with processes.Job(2) as job:
        job.start_all(load_each, folder, suffix, expected)
        job.results()


def test_exported_programs_bring_their_groups(tmp_path):
    check_in_python(tmp_path, "pt2", saved(tmp_path, "export"))


def test_the_host_has_nothing_of_ours():
    libraries = subprocess.check_output("ldd $(command -v plain_host)", shell=True, timeout=60)
    assert b"libtorch" in libraries
    assert b"dist_c10d" not in b"".join(line.split()[0] for line in libraries.splitlines())
