"""The installed forms: the CMake package, and on request the wheel and the sdist."""

import os
import re
import shlex
import site
import sys
from pathlib import Path

import pytest
import torch
from doc_examples import ROOT, run, run_examples

import dist_c10d as dist

BUILD = Path(os.environ["DIST_C10D_BUILD_DIR"])
PYTHON = shlex.quote(sys.executable)


class HoldsAHandle(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.tp = dist.ProcessGroup("tp", rank=1, size=7)

    def forward(self):
        return self.tp.size()


@pytest.mark.deadline(400)
def test_a_downstream_program_that_only_loads_gets_the_classes(tmp_path):
    dist.jit.script(HoldsAHandle()).save(tmp_path / "model.pt")
    source = Path(__file__).with_name("downstream")
    run(f"cmake --install '{BUILD}' --prefix prefix", tmp_path)
    run(
        f"cmake -S '{source}' -B build -DCMAKE_PREFIX_PATH=\"$PWD/prefix\" "
        "-DCMAKE_EXE_LINKER_FLAGS=-Wl,--as-needed && cmake --build build",
        tmp_path,
    )
    assert run("build/only_load model.pt", tmp_path) == "7\n"
    libraries = run("ldd build/only_load", tmp_path)
    assert "prefix/lib/libdist_c10d.so" in libraries
    assert not re.search(r"lib(torch_)?python", libraries)
    assert "shm" in run("prefix/bin/dist-c10d info", tmp_path)


def configure_for_a_cuda_libtorch(folder, *files_beside_it):
    """CMake only looks at the files, so empty ones will do."""
    for name in [
        "torch/include/torch/csrc/distributed/c10d/Backend.hpp",
        "torch/include/torch/headeronly/version.h",
        "torch/lib/libtorch_cpu.so",
        "torch/lib/libtorch_cuda.so",
        *files_beside_it,
    ]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return run(
        f"CUDA_HOME=$PWD/toolkit cmake -S '{ROOT}' -B build -DCMAKE_PREFIX_PATH=\"$PWD/torch\" "
        "-DFETCHCONTENT_FULLY_DISCONNECTED=ON -DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON",
        folder,
    )


def test_it_links_torchs_cuda_runtime_and_not_a_newer_toolkits(tmp_path):
    torchs = "nvidia/cuda_runtime/lib/libcudart.so.12"
    configure_for_a_cuda_libtorch(tmp_path, torchs, "toolkit/lib64/libcudart.so.13")
    cache = (tmp_path / "build" / "CMakeCache.txt").read_text()
    assert f"DIST_C10D_CUDART:FILEPATH={tmp_path / torchs}\n" in cache


def test_it_configures_offline_without_python_and_says_what_is_left_out(tmp_path):
    output = configure_for_a_cuda_libtorch(tmp_path)
    assert "leaving the dist-c10d command and the benchmarks out" in output
    assert "leaving NCCL out: libtorch's nccl.h was not found" in output
    assert "Python_EXECUTABLE" not in (tmp_path / "build" / "CMakeCache.txt").read_text()


def declared_for_export():
    """The functions and classes that public headers mark, with the words in each class's body."""
    headers = "".join(h.read_text() for h in (ROOT / "csrc/include/dist_c10d").glob("*.h"))
    code = re.sub(r"<\w+\(\)>|//.*|/\*(?s:.*?)\*/", "", headers)
    classes = re.findall(r"^(?:class|struct) DIST_C10D_API (\w+)(.*\};|(?s:.*?)^\};)", code, re.M)
    members = {name: set(re.findall(r"(\w+)[(;]", body)) | {name, ""} for name, body in classes}
    return set(re.findall(r"(?<!class )(?<!struct )DIST_C10D_API [^;({]*?(\w+)\(", code)), members


def test_only_what_the_public_headers_declare_is_exported():
    functions, members = declared_for_export()

    def is_declared(qualified):
        name, _, member = re.sub(
            r"^dist_c10d::((bindings|embedding|functional)::)?", "", qualified
        ).partition("::")
        return member.partition("::")[0] in members[name] if name in members else name in functions

    library = Path(dist.cmake_prefix_path, "lib", "libdist_c10d_core.so")
    symbols = run(f"nm --dynamic --defined-only --demangle '{library}'", ROOT).splitlines()
    names = [
        re.search(r" (?:typeinfo (?:name )?for |vtable for )?(dist_c10d[:_][\w:]+)", s)
        for s in symbols
    ]
    assert len(names) > 100
    assert [symbol for symbol, name in zip(symbols, names, strict=True) if not name] == []
    assert [name[1] for name in names if not is_declared(name[1])] == []
    assert not any(map(is_declared, ["dist_c10d::split", "dist_c10d::Group::rank"]))


def test_importing_under_another_torch_says_how_to_rebuild(tmp_path):
    (tmp_path / "other.py").write_text(
        "import torch\n"
        "torch.__version__ = '2.9.1+cpu'\n"
        "try:\n"
        "    import dist_c10d\n"
        "except ImportError as error:\n"
        "    print(error)\n"
    )
    message = run(f"{PYTHON} other.py", tmp_path)
    assert "but torch 2.9.1+cpu is installed" in message
    assert "pip install --no-build-isolation" in message


def new_environment(folder):
    """A virtual environment that sees this one's torch, and not this build."""
    run(f"{PYTHON} -m venv --without-pip venv", folder)
    packages = next(folder.glob("venv/lib/python*/site-packages"))
    # Wheels find libtorch beside themselves, so torch has to be in the same folder.
    for source in map(Path, site.getsitepackages()):
        for item in source.iterdir():
            (packages / item.name).symlink_to(item)
    path = [entry for entry in os.environ["PATH"].split(":") if not entry.startswith(str(BUILD))]
    return {**os.environ, "PYTHONPATH": "", "PATH": ":".join([f"{folder}/venv/bin", *path])}


@pytest.mark.on_request
@pytest.mark.deadline(2400)
@pytest.mark.parametrize("form", ["wheel from the sdist", "git URL"])
def test_pip_installs_a_package_that_runs_the_docs(form, tmp_path):
    pytest.importorskip("scikit_build_core", reason="building a wheel needs scikit-build-core")
    env = new_environment(tmp_path)
    source = f"git+file://{ROOT}"
    if form != "git URL":
        run(f"python -m build --no-isolation --outdir dist '{ROOT}'", tmp_path, env, seconds=1800)
        source = next(tmp_path.glob("dist/*.whl"))
    run(
        f"python -m pip install --no-build-isolation --no-index '{source}'",
        tmp_path,
        env,
        seconds=1800,
    )

    requirements = run(
        "python -c \"import importlib.metadata as m; print(*m.requires('dist_c10d'))\"",
        tmp_path,
        env,
    )
    assert requirements == f"torch=={torch.__version__.partition('+')[0]}\n"
    assert run("command -v dist-c10d", tmp_path, env).startswith(str(tmp_path))
    for page in ("README.md", "docs/serving.md"):
        assert run_examples(ROOT / page, tmp_path, env) > 0
