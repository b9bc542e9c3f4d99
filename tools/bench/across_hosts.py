"""Measures dist_c10d across hosts beside stock Gloo, Open MPI and MPICH, over the same links.

The hosts are namespaces on this machine, so it needs root. Tensors are float32. The contenders take
turns, round after round, and each figure is a median over the rounds.
"""

# ruff: noqa: RUF001 - the table uses the multiplication sign

import argparse
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

from compare import print_table, say
from contenders import DEADLINE_SECONDS, HERE, Figures, NotMeasured, fastest_forms
from delay_line import round_trip_us, two_hosts_apart
from targets import KIB, MIB, Row, median_figures
from virtual_hosts import INTERFACE, Cluster, address_of

Process = subprocess.Popen[str]

LARGE = ["all_reduce", "reduce_scatter", "all_gather", "broadcast"]
SIZES = [8, 64, 512, 4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB]
MPIS = ["openmpi", "mpich"]

VARIABLES = {
    "OMP_NUM_THREADS": "1",
    "MASTER_ADDR": address_of(0),
    "MASTER_PORT": "29500",
    "GLOO_SOCKET_IFNAME": INTERFACE,
}
MPIRUN_OPTIONS = {
    "openmpi": "--allow-run-as-root --bind-to none --host {hosts} --mca plm_rsh_agent {agent} "
    "--mca plm_rsh_no_tree_spawn 1 --mca pml ob1 --mca btl self,vader,tcp "
    "--mca btl_tcp_if_include {wire} --mca oob_tcp_if_include {wire} "
    "--mca mpi_yield_when_idle {crowded}",
    # UCX would share memory between namespaces.
    "mpich": "-bind-to none -hosts {hosts} -launcher rsh -launcher-exec {agent} -iface {wire} "
    "-genv UCX_TLS self,tcp -genv UCX_NET_DEVICES {wire}",
}


@dataclass
class Setting:
    """Runs contenders on a cluster with `each` ranks on every host. Times are in µs."""

    cluster: Cluster
    each: int
    collectives: list[str]
    sizes: list[int]
    seconds: float

    @property
    def ranks(self) -> int:
        return self.each * len(self.cluster.hosts)

    def __str__(self) -> str:
        return f"{len(self.cluster.hosts)} × {self.each}"

    def start(self, host: int, command: list[str], out: IO[str] | int, log: IO[str]) -> Process:
        return subprocess.Popen(
            [*self.cluster.hosts[host].prefix(), *command],
            env=os.environ | VARIABLES,
            stdin=subprocess.DEVNULL,
            stdout=out,
            stderr=log,
            text=True,
        )

    def output_of(self, commands: list[tuple[int, list[str]]]) -> str:
        """Runs each on its host, and returns what the first printed."""
        with ExitStack() as stack:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            processes: list[Process] = []
            for host, command in commands:
                process = self.start(host, command, log if processes else subprocess.PIPE, log)
                processes.append(stack.enter_context(process))
                stack.callback(process.terminate)
            output, _ = processes[0].communicate(timeout=DEADLINE_SECONDS)
            if any(process.wait(DEADLINE_SECONDS) for process in processes):
                log.seek(0)
                raise NotMeasured(f"{shlex.join(commands[0][1])} failed:\n{log.read()}")
        return output

    def on_every_rank(self, *command: str, pinned: bool = False) -> str:
        cpus = sorted(os.sched_getaffinity(0))

        def of(rank: int) -> list[str]:
            pin = ["taskset", "-c", str(cpus[rank])] if pinned and self.ranks <= len(cpus) else []
            return [*pin, "env", f"RANK={rank}", f"WORLD_SIZE={self.ranks}", *command]

        return self.output_of([(rank // self.each, of(rank)) for rank in range(self.ranks)])

    def sweep_options(self) -> list[str]:
        collectives, sizes = ",".join(self.collectives), ",".join(map(str, self.sizes))
        return (
            f"--json --collectives {collectives} --sizes {sizes} --seconds {self.seconds}".split()
        )

    def ours(self, network: str) -> Figures:
        """On UCX the ranks are pinned as MPI's are. Gloo's threads need other cores."""
        command = ["dist-c10d", "bench", "--backend", f"shm+{network}", *self.sweep_options()]
        return fastest_forms(self.on_every_rank(*command, pinned=network == "ucx"))

    def python(self, task: str, *options: str) -> Figures:
        script = str(HERE / "python_hosts_rank.py")
        (size,) = self.sizes
        command = [sys.executable, script, task, str(size), str(self.seconds), *options]
        # In some versions of torch, Gloo prints before it.
        figures: Figures = json.loads(self.on_every_rank(*command).splitlines()[-1])
        return figures

    def mpi(self, flavor: str) -> Figures:
        mpirun, program = f"mpirun.{flavor}", shutil.which(f"mpi_bench_{flavor}")
        if not program or not shutil.which(mpirun):
            raise NotMeasured(f"it needs {mpirun}, and `tools/dev build benchmarks`")
        hosts = {address_of(number): host for number, host in enumerate(self.cluster.hosts)}
        with tempfile.TemporaryDirectory() as folder:
            # Stands in for rsh.
            agent = Path(folder) / "agent"
            cases = (
                f'{at}) exec {shlex.join(to.prefix())} sh -c "$*";;' for at, to in hosts.items()
            )
            agent.write_text(f"#!/bin/sh\nat=$1; shift\ncase $at in {' '.join(cases)} esac\n")
            agent.chmod(0o700)
            options = MPIRUN_OPTIONS[flavor].format(
                hosts=",".join(f"{address}:{self.each}" for address in hosts),
                agent=agent,
                wire=INTERFACE,
                crowded=int(self.ranks > len(os.sched_getaffinity(0))),
            )
            command = [mpirun, *options.split(), "-n", str(self.ranks), program]
            return fastest_forms(self.report_of([*command, *self.sweep_options()]))

    def report_of(self, mpirun: list[str]) -> str:
        """Ends the job once it has reported, since over TCP MPICH may hang in MPI_Finalize."""
        command = ["timeout", str(DEADLINE_SECONDS), *mpirun]
        with (
            tempfile.TemporaryFile("w+") as log,
            self.start(0, command, subprocess.PIPE, log) as job,
        ):
            assert job.stdout
            report = ""
            for line in job.stdout:
                report += line
                if line == "}\n":
                    job.terminate()
                    job.communicate()
                    return report
            log.seek(0)
            raise NotMeasured(f"{shlex.join(mpirun)} failed:\n{report}{log.read()}")


def medians_of(runs: dict[str, Callable[[], Figures]], rounds: int) -> dict[str, Figures]:
    samples: dict[str, list[Figures]] = {name: [] for name in runs}
    for number in range(1, rounds + 1):
        # Going back and forth cancels a steady drift in the machine's speed.
        for name in runs if number % 2 else reversed(runs):
            say(f"round {number} of {rounds}: {name}")
            samples[name].append(runs[name]())
    return {name: median_figures(figures) for name, figures in samples.items()}


def at_most(measure: str, figure: float, limit: float, unit: str, detail: str = "") -> Row:
    return Row(measure, f"{figure:.2f}{unit}{detail}", f"at most {limit}{unit}", figure <= limit)


def bandwidth(options: argparse.Namespace) -> Iterator[Row]:
    for hosts, each in (2, 4), (4, 3):
        with Cluster(hosts, rate="1gbit") as cluster:
            setting = Setting(cluster, each, LARGE, [options.bytes], options.seconds)
            runs: dict[str, Callable[[], Figures]] = {
                "stock": partial(setting.python, "stock", *LARGE),
                **{flavor: partial(setting.mpi, flavor) for flavor in MPIS},
                **{network: partial(setting.ours, network) for network in options.networks},
            }
            times = {
                name: {key.split()[0]: time for key, time in figures.items()}
                for name, figures in medians_of(runs, options.rounds).items()
            }
            for network in options.networks:
                sent = setting.python(f"shm+{network}", *LARGE)
                for call in LARGE:
                    title, ours = f"{setting}, {network}: {call}", times[network][call]
                    peers = {name: times[name][call] for name in ["stock", *MPIS]}
                    yield from judge_large(title, call, hosts, ours, peers, sent[call])


def judge_large(
    title: str, call: str, hosts: int, ours: float, peers: Figures, sent: float
) -> Iterator[Row]:
    def against(peer: str, name: str, limit: float) -> Row:
        detail = f" ({ours / 1e3:.0f} ms; {peer} {peers[peer] / 1e3:.0f})"
        return at_most(f"{title}, over {name}", ours / peers[peer], limit, "×", detail)

    reduces = "reduce" in call
    yield against(min(peers, key=peers.__getitem__), "the best peer", 1.4 if reduces else 1.1)
    if reduces:
        yield against("stock", "stock Gloo", 0.7 if (call, hosts) == ("all_reduce", 2) else 1.15)
    limit = 2.2 if call == "all_reduce" and hosts > 2 else 1.1
    yield at_most(f"{title}, sent by the busiest host", sent, limit, " tensors")


def latency(options: argparse.Namespace) -> Iterator[Row]:
    with Cluster(2) as cluster:
        sizes = [size for size in SIZES if size <= options.bytes]
        setting = Setting(cluster, 1, ["all_reduce"], sizes, options.seconds)
        runs = {flavor: partial(setting.mpi, flavor) for flavor in MPIS}
        times = medians_of({**runs, "ucx": partial(setting.ours, "ucx")}, options.rounds)
    for key, ours in times["ucx"].items():
        best, flavor = min((times[flavor][key], flavor) for flavor in MPIS)
        detail = f" ({ours:.0f} µs; {flavor} {best:.0f})"
        yield at_most(
            f"{setting}, ucx: {key} B, over the faster MPI", ours / best, 1.25, "×", detail
        )


def delay(options: argparse.Namespace) -> Iterator[Row]:
    with two_hosts_apart(0.002) as cluster:
        setting = Setting(cluster, 2, ["all_reduce"], [16], options.seconds)
        runs: dict[str, Callable[[], Figures]] = {
            "round trip": lambda: {"": round_trip_us(cluster)},
            **{network: partial(setting.ours, network) for network in options.networks},
        }
        times = medians_of(runs, options.rounds)
    trip = times["round trip"][""]
    for network in options.networks:
        (ours,) = times[network].values()
        title = f"{setting}, {network}, 2 ms apart: a small all_reduce"
        yield at_most(title, ours / trip, 0.75, " round trips", f" ({ours:.0f} µs of {trip:.0f})")


MEASURES = {measure.__name__: measure for measure in (bandwidth, latency, delay)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=MEASURES, default=list(MEASURES))
    add("--networks", nargs="+", choices=["ucx", "gloo"], default=["ucx", "gloo"])
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add("--seconds", type=float, default=0.3, help="spent on a figure (default: %(default)s)")
    add("--bytes", type=int, default=16 * MIB, help="of the largest tensor (default: 16 MiB)")
    options = parser.parse_args()
    if options.rounds < 1 or options.bytes < KIB:
        parser.error("--rounds must be at least 1, and --bytes at least 1024")
    try:
        for name in options.only:
            print_table(list(MEASURES[name](options)))
            print(flush=True)
    except NotMeasured as reason:
        sys.exit(f"Not measured: {reason}")


if __name__ == "__main__":
    main()
