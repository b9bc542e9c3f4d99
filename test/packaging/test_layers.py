"""Includes point one way, and the core knows nothing of TorchScript."""

import re
import subprocess
from pathlib import Path

import pytest
from doc_examples import ROOT

import dist_c10d

# Each may include those before it. A folder may include its parent, but not the reverse.
LAYERS = [
    "common",
    "base",
    "store",
    "membership",
    "transport",
    "backend",
    "group",
    "frontend",
    "calls",
    "bindings",
    "ops",
    "serving",
    "interop",
]
CORE = ROOT / "csrc"


def private_includes(folder):
    """Pairs of a file and the folder, under csrc, of a private header that it includes."""
    for file in [*folder.rglob("*.h"), *folder.rglob("*.cpp")]:
        for header in re.findall(r'#include "(.*)"', file.read_text()):
            if (CORE / header).exists():
                yield file, Path(header).parent


def is_allowed(folder, included):
    if folder.parts[0] == included.parts[0]:
        return folder.is_relative_to(included)
    return LAYERS.index(included.parts[0]) < LAYERS.index(folder.parts[0])


def test_every_folder_of_the_core_is_a_layer():
    assert {path.name for path in CORE.iterdir() if path.is_dir()} == {"include", *LAYERS}


def test_the_lowest_layer_includes_nothing_of_ours():
    assert [file for file in (CORE / "common").iterdir() if '#include "' in file.read_text()] == []


@pytest.mark.parametrize("layer", LAYERS[1:])
def test_includes_point_one_way(layer):
    includes = list(private_includes(CORE / layer))
    assert includes
    assert [(f, i) for f, i in includes if not is_allowed(f.parent.relative_to(CORE), i)] == []


@pytest.mark.parametrize("folder", ["csrc/include", "torchbind", "python", "tools", "examples"])
def test_only_the_core_includes_its_private_headers(folder):
    allowed = [Path("common")] if folder == "tools" else []
    assert [(f, i) for f, i in private_includes(ROOT / folder) if i not in allowed] == []


def test_the_core_uses_nothing_of_torchscript():
    def from_torchscript(library):
        path = Path(dist_c10d.cmake_prefix_path) / "lib" / library
        symbols = subprocess.check_output(["nm", "-DCu", path], text=True, timeout=60)
        return re.findall(r" U (torch::jit::.*)", symbols)

    assert from_torchscript("libdist_c10d.so")
    assert from_torchscript("libdist_c10d_core.so") == []
