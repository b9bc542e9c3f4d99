"""Installs the libraries that we are measured against, and says how each is started."""

import atexit
import os
import shutil
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from contenders import HERE, NotMeasured, launcher, output_of, under_mpirun

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dist_c10d/peers"
BUILD = Path(os.environ.get("DIST_C10D_BUILD_DIR", "."))

# Their traffic stays on this host. The programs pin themselves, as `dist-c10d launch` would.
OPEN_MPI = "--allow-run-as-root --bind-to none"
WITH_UCX = (
    "--mca pml ucx --mca opal_common_ucx_tls any --mca opal_common_ucx_devices any "
    "-x UCX_TLS=self,sm"
)
HYDRA = "-hosts 127.0.0.1 -iface lo -genv UCX_TLS self,sm -genv FI_TCP_IFACE lo"


def installed(name: str, *command: object) -> Path:
    """Runs the command, with the folder at its end, unless that has been done."""
    folder, words = CACHE / name, " ".join(map(str, command[1:]))
    note = folder / "installed-by"
    if not note.exists() or note.read_text() != words:
        print(f"installing {name} in {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        output_of(*command, folder)
        note.write_text(words)
    return folder


def from_conda(name: str, *packages: str) -> Path:
    conda = next(filter(shutil.which, ["micromamba", "mamba", "conda"]), None)
    if conda is None:
        raise NotMeasured(f"{name} comes from conda-forge, which needs micromamba, mamba or conda")
    return installed(name, conda, "create", "-qy", *packages, "-c", "conda-forge", "-p")


def from_pypi(name: str, *arguments: str) -> Path:
    return installed(name, sys.executable, "-m", "pip", "install", "-q", "--no-deps", *arguments)


def compiled(name: str, *arguments: object) -> Path:
    """Links with the timing loop that `dist-c10d bench` has."""
    path, common = BUILD / "bench" / name, BUILD / "tools/libtools_common.a"
    if not path.exists() or path.stat().st_mtime < common.stat().st_mtime:
        path.parent.mkdir(exist_ok=True)
        output_of("c++", "-std=c++20", "-O2", *arguments, common, "-o", path)
    return path


def mpi(prefix: Path, options: str) -> list[object]:
    program = compiled(
        prefix.name,
        *[HERE / "mpi_bench.cpp", f'-DMPI_FLAVOR="{prefix.name}"', "-DMPICH_SKIP_MPICXX"],
        *[f"-I{HERE.parent}", f"-I{prefix}/include", prefix / "lib/libmpi.so"],
        f"-Wl,-rpath,{prefix}/lib",
    )
    path = f"PATH={prefix}/bin:{os.environ['PATH']}"
    return ["env", path, "mpiexec", *options.split(), "-n", 2, program]


def open_mpi(options: str) -> list[object]:
    return mpi(from_conda("openmpi", "openmpi=5", "ucx"), f"{OPEN_MPI} {options}")


def intel_mpi() -> list[object]:
    packages = ["impi-rt==2021.18.1", "impi-devel==2021.18.1"]
    prefix = from_pypi("intel", "--ignore-installed", *packages, "--prefix")
    settings = [f"I_MPI_ROOT={prefix}", "I_MPI_FABRICS=shm", "I_MPI_PIN=0"]
    return ["env", *settings, *mpi(prefix, HYDRA)]


def remove_shared_memory(name: str) -> None:
    """DeepSpeed leaves its files behind."""
    for path in Path("/dev/shm").glob(f"*{name}*"):
        path.unlink()


def deepspeed() -> list[object]:
    import torch.utils.cpp_extension as extension

    folder = from_pypi("deepspeed", "--no-build-isolation", "deepspeed==0.20.4", "--target")
    own = folder / "shm.o"
    if not own.exists():
        # All that it needs of this header, which would bring Python with it.
        (folder / "torch").mkdir(exist_ok=True)
        (folder / "torch/extension.h").write_text(
            "#include <ATen/ATen.h>\nnamespace torch { using at::Tensor; }\n"
        )
        includes = [folder, *extension.include_paths()]
        source = folder / "deepspeed/ops/csrc/cpu/comm/shm.cpp"
        # Without OpenMP, which on one thread would only slow its small calls.
        options = ["-std=c++20", "-O2", *(f"-I{path}" for path in includes)]
        output_of("c++", *options, "-c", source, "-o", own)
    output_of("cmake", "--build", BUILD, "--target", "deepspeed_bench")
    libraries = extension.library_paths()[0]
    program = compiled(
        "deepspeed",
        *[own, BUILD / "tools/libdeepspeed_bench.a", "-ltorch_cpu", "-lc10"],
        *[f"-L{libraries}", f"-Wl,-rpath,{libraries}"],
    )
    name = uuid.uuid4().hex
    atexit.register(remove_shared_memory, name)
    return [*launcher(), program, "--name", name]


@dataclass(frozen=True)
class Peer:
    title: str
    command: Callable[[], list[object]]


PEERS = {
    "intel": Peer("Intel MPI", intel_mpi),
    "openmpi": Peer("Open MPI 5", lambda: open_mpi("--mca pml ob1 --mca btl self,sm")),
    "openmpi+ucx": Peer("Open MPI 5 on UCX", lambda: open_mpi(WITH_UCX)),
    "mpich": Peer("MPICH 5", lambda: mpi(from_conda("mpich", "mpich=5"), HYDRA)),
    "deepspeed": Peer("DeepSpeed", deepspeed),
    "system": Peer("this machine's Open MPI", lambda: under_mpirun("openmpi", "mpi_bench")),
}
BEST_PEERS = [name for name in PEERS if name != "system"]
