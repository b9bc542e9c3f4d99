"""How each contender is run, once. Times of collectives are in µs, keyed "all_reduce 4096"."""

import importlib.util
import json
import math
import os
import re
import shutil
import statistics
import subprocess
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

Figures = dict[str, float]

HERE = Path(__file__).parent
SHARDERS: dict[str, list[object]] = {
    "whole": ["dist-c10d", "shard"],
    "stripped": [sys.executable, HERE / "strip_collectives.py"],
}
LLAMA = "HuggingFaceTB/SmolLM2-135M"
DEADLINE_SECONDS = 1800
WAIT_SECONDS = 10
CROWDED_BYTES = 4096
# Of 64 bytes: as many as examples/potential sends, and as many as a real simulation might.
EXCHANGED_ROWS = [8, 2048]
# To GPT-2, "The best way to share a big job is"
PROMPT = "464 1266 835 284 2648 257 1263 1693 318\n"

MPIRUN_OPTIONS = {
    "openmpi": "--allow-run-as-root --oversubscribe --bind-to none --mca pml ob1 "
    "--mca btl self,vader --mca oob_tcp_if_include lo",
    "mpich": "-bind-to none -hosts 127.0.0.1",
}
# One thread per rank, and no traffic that leaves the host.
VARIABLES = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "UCX_TLS": "self,sm"}


class NotMeasured(Exception):
    """The contender is not installed, or it failed."""


def output_of(*command: object, prompts: str = "") -> str:
    words = [str(word) for word in command]
    environment = {**os.environ, **VARIABLES}
    result = subprocess.run(
        words,
        input=prompts,
        capture_output=True,
        text=True,
        env=environment,
        timeout=DEADLINE_SECONDS,
    )
    if result.returncode != 0:
        raise NotMeasured(f"{' '.join(words)} ended with {result.returncode}:\n{result.stderr}")
    return result.stdout


def launcher(ranks: int = 2, pinned: bool = True) -> list[object]:
    """Gloo hands each call between threads, and takes several times as long if they share one core.

    So it, and what is compared with it like for like, runs unpinned, as it would under torchrun.
    """
    return ["dist-c10d", "launch", "-n", ranks, "--no-label", *([] if pinned else ["--no-pin"])]


def under_mpirun(flavor: str, name: str, ranks: int = 2) -> list[object]:
    mpirun, program = f"mpirun.{flavor}", shutil.which(f"{name}_{flavor}")
    if not program or not shutil.which(mpirun):
        raise NotMeasured(f"it needs {mpirun}, and mpicc.{flavor} when CMake is run")
    command = [mpirun, *MPIRUN_OPTIONS[flavor].split(), "-n", ranks]
    if flavor == "openmpi":
        # It goes by the machine's cores, and does not see that we have kept only two.
        command += ["--mca", "mpi_yield_when_idle", int(ranks > len(os.sched_getaffinity(0)))]
    return [*command, program]


def fastest_forms(report: str) -> Figures:
    """The better of each call's times in place and out of place."""
    figures: Figures = {}
    for result in json.loads(report)["results"]:
        key = f"{result['collective']} {result['bytes']}"
        if result["wrong"]:
            raise NotMeasured(f"{key} gave wrong values")
        figures[key] = min(figures.get(key, math.inf), result["time_us"])
    return figures


def time_per_token(replies: str) -> Figures:
    _warm_up, *times = re.findall(r"([\d.]+) ms per token", replies)
    return {"ms per token": statistics.median(map(float, times))}


def decode(form: str, parent: Path, *options: str) -> Figures:
    """Shards the model into a folder of this form's, unless that has been done, and serves it."""
    if not ((folder := parent / form) / "manifest.json").exists():
        output_of(*SHARDERS[form], *options, "-n", 2, "-o", folder, "--dtype", "float32")
    return time_per_token(output_of("text_server", folder, prompts=PROMPT * 6))


@dataclass
class Contenders:
    sizes: list[int]
    seconds: float
    model: str
    scratch: Path
    packages: Path | None

    def by_name(self) -> dict[str, Callable[[], Figures]]:
        """In running order, which keeps those that are compared close in time."""
        all_reduce = ["--collectives", "all_reduce"]
        crowded = [*all_reduce, "--sizes", str(CROWDED_BYTES), "--seconds", str(10 * self.seconds)]
        # Gloo's calls take a thousand times as long, and vary more.
        gloo_seconds = 5 * self.seconds
        return {
            "scripted forms": lambda: self.python("forms", self.seconds),
            "eager forms": lambda: self.python("eager", self.seconds, torch_backend="dist_c10d"),
            "package": lambda: json.loads(output_of(*launcher(), "package_bench", self.chain)),
            "package checks": lambda: json.loads(
                output_of(*launcher(1), "package_checks_bench", *self.checked_and_not)
            ),
            "launched shards": lambda: self.small_sets_under(launcher()),
            "shard set": lambda: self.small_sets_under(launcher(1, pinned=False)),
            "growth": lambda: json.loads(
                output_of(*launcher(), sys.executable, HERE / "growth.py")
            ),
            "float32": lambda: self.ours("shm", *all_reduce),
            "bfloat16": lambda: self.ours("shm", *all_reduce, "--dtype", "bfloat16"),
            "script": lambda: self.python("script", self.seconds),
            "stock gloo": lambda: self.python("stock", gloo_seconds, torch_backend="gloo"),
            "gloo": lambda: self.ours("gloo", *all_reduce, "--seconds", str(gloo_seconds)),
            "crowded shm": lambda: self.ours("shm", *crowded, ranks=4),
            "crowded openmpi": lambda: self.mpi("openmpi", *crowded, ranks=4),
            "demo": lambda: self.gpt2("whole"),
            "demo without collectives": lambda: self.gpt2("stripped"),
            "transformers": self.transformers,
            "smollm": lambda: self.llama("whole"),
            "smollm without collectives": lambda: self.llama("stripped"),
            "ddp": lambda: self.python("ddp", 20 * self.seconds, torch_backend="dist_c10d"),
            "ddp on stock gloo": lambda: self.python(
                "ddp", 20 * self.seconds, torch_backend="gloo"
            ),
            "trainer": self.trainer,
            "openmpi exchange": lambda: self.exchange("openmpi"),
            "mpich exchange": lambda: self.exchange("mpich"),
            "waiting": lambda: self.python("waiting", WAIT_SECONDS),
        }

    def sweep(self, *command: object, options: tuple[str, ...]) -> Figures:
        sizes = ",".join(map(str, self.sizes))
        return fastest_forms(
            output_of(*command, "--json", "--sizes", sizes, "--seconds", self.seconds, *options)
        )

    def ours(self, backend: str, *options: str, ranks: int = 2) -> Figures:
        launch = launcher(ranks, pinned=backend != "gloo")
        return self.sweep(*launch, "dist-c10d", "bench", "--backend", backend, options=options)

    def mpi(self, flavor: str, *options: str, ranks: int = 2) -> Figures:
        return self.sweep(*under_mpirun(flavor, "mpi_bench", ranks), options=options)

    def exchange(self, flavor: str) -> Figures:
        """Keyed as "ours 512" and "MPI 512", by the bytes that go to the peer."""
        figures: Figures = {}
        for rows in EXCHANGED_ROWS:
            times = json.loads(output_of(*under_mpirun(flavor, "exchange_bench"), rows))
            figures |= {f"{name} {64 * rows}": time for name, time in times.items()}
        return figures

    def trainer(self) -> Figures:
        report = json.loads(output_of(*launcher(pinned=False), "trainer_bench"))
        return {"ms per step": report["step"] / 1e3}

    def python(self, task: str, seconds: float, torch_backend: str | None = None) -> Figures:
        command = [HERE / "python_rank.py", task, "--seconds", seconds, "--sizes", *self.sizes]
        if torch_backend:
            command += ["--torch", torch_backend, self.new_store()]
        launch = launcher(pinned=task not in ("stock", "ddp"))
        # In some versions of torch, Gloo prints before it.
        *_, report = output_of(*launch, sys.executable, *command).splitlines()
        figures: Figures = json.loads(report)
        return figures

    def gpt2(self, form: str) -> Figures:
        return decode(form, self.scratch, self.model, "--trace")

    def llama(self, form: str) -> Figures:
        return decode(form, self.packages or self.scratch / "packages", LLAMA)

    def transformers(self) -> Figures:
        if not importlib.util.find_spec("accelerate"):
            raise NotMeasured("transformers' tensor parallelism needs accelerate")
        command = [HERE / "transformers_rank.py", LLAMA, self.new_store(), *PROMPT.split()]
        return time_per_token(output_of(*launcher(pinned=False), sys.executable, *command))

    @cached_property
    def chain(self) -> Path:
        output_of(sys.executable, HERE / "package_chain.py", path := self.scratch / "chain.pt2")
        return path

    @cached_property
    def checked_and_not(self) -> list[Path]:
        paths = [self.scratch / "checked.pt2", self.scratch / "unchecked.pt2"]
        output_of(sys.executable, HERE / "package_checks.py", *paths)
        return paths

    @cached_property
    def small_sets(self) -> list[Path]:
        folders = [self.scratch / "script", self.scratch / "package"]
        output_of(sys.executable, HERE / "small_set.py", *folders)
        return folders

    def small_sets_under(self, launch: list[object]) -> Figures:
        return {
            folder.name: json.loads(output_of(*launch, "shard_set_bench", folder))["call"]
            for folder in self.small_sets
        }

    def new_store(self) -> str:
        return f"file://{self.scratch / uuid.uuid4().hex}"
