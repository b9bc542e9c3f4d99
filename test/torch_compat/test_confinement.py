"""Only `dist_c10d._torch_compat` uses private parts of torch, and it says why and for how long."""

import ast
import os
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[2] / "python/dist_c10d"
COMPAT = PACKAGE / "_torch_compat"
TREES = {path: ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}
# Public in Python, whatever they look like.
OF_PYTHON = {"_asdict", "_fields", "_replace", "_getframe"}
# What the sharder needs of transformers, which has no public names for them.
OF_TRANSFORMERS = {
    "_attn_implementation",
    "_experts_implementation",
    "_from_config",
    "_get_dtype_plan",
    "_init_weights",
    "_keys_to_ignore_on_load_missing",
    "_keys_to_ignore_on_load_unexpected",
}


def is_private(name):
    return re.fullmatch(r"_\w+", name) and not name.endswith("__")


def names_defined(tree):
    """Functions, classes, variables, and what is assigned to an attribute of `self`."""
    for node in ast.walk(tree):
        match node:
            case ast.FunctionDef(name) | ast.ClassDef(name) | ast.Name(name, ast.Store()):
                yield name
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                yield name


def private_uses(tree):
    """Private modules of torch, and private attributes that this module does not define."""
    own = OF_PYTHON | OF_TRANSFORMERS | set(names_defined(tree))
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                paths = [alias.name for alias in names]
            case ast.ImportFrom(str(module), names, 0):
                paths = [f"{module}.{alias.name}" for alias in names]
            case ast.Constant(str(text)):
                paths = [text]
            case ast.Attribute(attr=name) | ast.Call(
                ast.Name("getattr" | "setattr" | "hasattr"), [_, ast.Constant(str(name)), *_]
            ) if is_private(name) and name not in own:
                yield name
                continue
            case ast.Attribute():
                paths = [ast.unparse(node)]
            case _:
                continue
        for path in paths:
            if re.fullmatch(r"torch[\w.]*", path) and any(map(is_private, path.split("."))):
                yield path


def test_no_other_module_uses_a_private_name_of_torch():
    uses = {
        str(path.relative_to(PACKAGE)): found
        for path, tree in TREES.items()
        if not path.is_relative_to(COMPAT) and (found := sorted(set(private_uses(tree))))
    }
    assert uses == {}


@pytest.mark.parametrize(
    ("source", "is_found"),
    [
        ("import torch._dynamo", True),
        ("from torch.utils import _pytree", True),
        ("torch._C.is_tracing()", True),
        ("module._parameters", True),
        ("getattr(op, '_schema')", True),
        ("sys.modules.get('torch._inductor.graph')", True),
        ("self._own = torch.__version__; other._own", False),
    ],
)
def test_what_counts_as_private(source, is_found):
    assert any(private_uses(ast.parse(source))) == is_found


@pytest.mark.parametrize(
    "path",
    [path for path in TREES if path.parent == COMPAT and path.stem != "__init__"],
    ids=os.path.basename,
)
def test_each_piece_names_its_versions_and_has_a_test(path):
    assert re.search(r"Needed by torch \d\.\d+ to \d\.\d+", ast.get_docstring(TREES[path]))
    tests = "".join(file.read_text() for file in Path(__file__).parent.glob("test_*.py"))
    assert f"def test_{path.stem}_is_needed" in tests
