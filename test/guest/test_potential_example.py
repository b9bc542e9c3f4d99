"""examples/potential gives the energies and forces of the unsplit model, however it is split."""

import importlib.util
import math
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from support import mpi

MODEL = Path(__file__).parents[2] / "examples/potential/model.py"
STEPS, STEPS_PER_LINE = 200, 20


@pytest.fixture(scope="module")
def weights():
    spec = importlib.util.spec_from_file_location("potential", MODEL)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.Potential()


def save(path, *arguments):
    subprocess.run([sys.executable, MODEL, path, *map(str, arguments)], check=True, timeout=280)
    return path


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    return save(tmp_path_factory.mktemp("potential") / "model.pt")


def unsplit(weights, positions):
    """Over all pairs, with no list and no exchange."""
    x = positions.clone().requires_grad_()
    apart = torch.eye(len(x))[..., None] * 100
    distances = ((x[:, None] - x).square().sum(2, keepdim=True) + apart).sqrt()
    fading = torch.where(distances < 1.5, (distances * math.pi / 1.5).cos() + 1, 0)
    features = weights.species.expand(len(x), -1)
    for layer in weights.layers:
        messages = features * fading * (-distances * weights.decays).exp()
        features = features + layer(messages.sum(1)).tanh()
    energy = weights.readout(features).sum() + (fading / distances**4).sum()
    return energy.detach(), -torch.autograd.grad(energy, x)[0]


def assert_simulates(weights, flavor, ranks, path, partitions=1):
    program = shutil.which(f"simulate_{flavor}") or pytest.skip(f"needs mpicc.{flavor}")
    lines = mpi.run(flavor, ranks, program, path, STEPS, partitions).splitlines()
    rows = torch.tensor([list(map(float, line.split())) for line in lines], dtype=torch.float64)
    for partition in range(partitions):
        own = rows[rows[:, 0] == partition]
        positions, forces = own[:, 2:].view(STEPS // STEPS_PER_LINE, -1, 2, 3).unbind(2)
        for seen in zip(positions, own[:, 1], forces, strict=True):
            torch.testing.assert_close(seen[1:], unsplit(weights, seen[0]), atol=1e-10, rtol=0)
        assert (positions[-1] - positions[0]).abs().max() > 0.1
        assert positions[0, :, 0].max() < 7.5  # So the last of four ranks began with no atom.


@pytest.mark.parametrize(
    ("flavor", "ranks", "partitions"),
    [("openmpi", 1, 1), ("mpich", 2, 1), ("openmpi", 3, 1), ("openmpi", 4, 1), ("mpich", 4, 2)],
)
def test_as_torchscript(weights, scripted, flavor, ranks, partitions):
    assert_simulates(weights, flavor, ranks, scripted, partitions)


@pytest.mark.on_request
@pytest.mark.deadline(400)
@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
def test_as_a_package(weights, tmp_path, ranks):
    assert_simulates(weights, "openmpi", ranks, save(tmp_path / "model.pt2", ranks))
