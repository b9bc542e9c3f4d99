"""Runs module-level functions on real processes, and brings back their results or tracebacks.

Most tests need one line:

    assert processes.run(sum_of_ranks, 3, "gloo") == [3, 3, 3]

Tests of faults drive a `Job`, whose processes start with torchrun's variables but no group:

    with processes.Job(2) as job:
        survivor, victim = job.start_all(wait_for_a_death)
        job.board.read("ready.1")               # posted through processes.board()
        victim.signal(signal.SIGKILL)
        assert "PeerLost" in survivor.result(within=5)

The processes are forked from a server that has imported torch already, and end with _exit. A test
of what happens at interpreter exit needs `subprocess` instead.
"""

import contextlib
import faulthandler
import multiprocessing
import os
import reprlib
import signal
import socket
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta

import torch

import dist_c10d as dist

from . import hosts
from .board import Board, wait_until

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "numpy", "pytest", "dist_c10d"])

_board = None


class RankFailed(AssertionError):
    """A process raised, or ended without a result."""


def board():
    """Inside a process of a job, the board that the test knows as `job.board`."""
    return _board


@contextlib.contextmanager
def reserved_port():
    """A loopback port that a store may listen on, and that the kernel hands to nobody else."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def preloading(library):
    """The variable, with the library after whatever is preloaded already, such as a sanitizer."""
    return {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}"}


def _describe(error):
    """The traceback and its innermost variables, since pytest does not explain asserts here."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    brief = reprlib.Repr()
    brief.maxstring = brief.maxother = 400
    variables = (f"    {name} = {brief.repr(value)}\n" for name, value in frame.f_locals.items())
    return "".join([*traceback.format_exception(error), *variables])


def _main(fn, args, environment, host, job_board, note, lifetime):
    global _board
    if host:
        host.enter()
    _board = job_board
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    faulthandler.enable()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Ends this process even if pytest itself is killed.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.alarm(lifetime)
    try:
        job_board.post(note, (fn(*args), None))
    except BaseException as error:
        job_board.post(note, (None, _describe(error)))
        raise SystemExit(1) from None


class Process:
    """One process of a job."""

    def __init__(self, rank, fn, args, environment, host, job_board, note):
        self.rank = rank
        self._board = job_board
        self._note = note
        until_deadline, _ = signal.getitimer(signal.ITIMER_REAL)
        lifetime = int(until_deadline) + 10 if until_deadline else 0
        self._process = _context.Process(
            target=_main, args=(fn, args, environment, host, job_board, note, lifetime)
        )
        self._process.start()
        self.pid = self._process.pid

    def is_alive(self):
        return self._process.is_alive()

    def is_done(self):
        """Whether `result` would return or raise at once."""
        return self._board.has(self._note) or not self.is_alive()

    def signal(self, number):
        if self.is_alive():
            # The fork server reaps a process a moment before it says so.
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def exit_code(self, within=60):
        """Waits for the end: 0 if the function returned, 1 if it raised, or minus the signal."""
        wait_until(lambda: not self.is_alive(), within, f"rank {self.rank} to exit")
        return self._process.exitcode

    def result(self, within=60):
        """What the function returned. Raises RankFailed, or TimeoutError if it is still running."""
        wait_until(self.is_done, within, f"the result of rank {self.rank}")
        if not self._board.has(self._note):
            raise RankFailed(f"rank {self.rank} ended with code {self.exit_code()} and no result")
        value, failure = self._board.read(self._note)
        if failure:
            raise RankFailed(f"rank {self.rank} raised:\n{failure}")
        return value

    def end(self):
        self.signal(signal.SIGKILL)
        self._process.join()


class Job:
    """Processes that share a loopback port and a board. Leaving the `with` kills what is left.

    With a `placement`, which gives each rank's host, they run on hosts made of namespaces.
    """

    def __init__(self, world_size, placement=None):
        self.world_size = world_size
        self.placement = placement
        self.processes = []
        self._held = contextlib.ExitStack()
        if placement:
            self.cluster = self._held.enter_context(hosts.cluster_of(max(placement) + 1))
            self.hosts = self.cluster.hosts
        self.port = self._held.enter_context(reserved_port())
        folder = self._held.enter_context(tempfile.TemporaryDirectory(prefix="dist_c10d-test-"))
        self.board = Board(folder)

    def __enter__(self):
        return self

    def __exit__(self, *_exception):
        for process in self.processes:
            process.end()
        self._held.close()

    def start(self, rank, fn, *args, env=None):
        """Starts `fn(rank, *args)`. `env` overrides variables, and a value of None unsets one."""
        variables = {
            **os.environ,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": self.port,
            "RANK": rank,
            "WORLD_SIZE": self.world_size,
            "LOCAL_RANK": rank,
            "LOCAL_WORLD_SIZE": self.world_size,
            **(hosts.VARIABLES if self.placement else {}),
            **(env or {}),
        }
        environment = {name: str(value) for name, value in variables.items() if value is not None}
        note = f"result-of-process-{len(self.processes)}"
        host = self.placement and self.hosts[self.placement[rank]]
        self.processes.append(Process(rank, fn, (rank, *args), environment, host, self.board, note))
        return self.processes[-1]

    def start_all(self, fn, *args, env=None):
        return [self.start(rank, fn, *args, env=env) for rank in range(self.world_size)]

    def results(self, within=100):
        """Every process's result, in the order started. One RankFailed tells of all failures."""
        wait_until(lambda: all(p.is_done() for p in self.processes), within, "the job to finish")
        values, failures = [], []
        for process in self.processes:
            try:
                values.append(process.result())
            except RankFailed as failure:
                failures.append(str(failure))
        if failures:
            raise RankFailed("\n".join(failures))
        return values


def _initialised(rank, fn, args, backend, timeout):
    dist.init_process_group(backend, timeout=timeout)
    result = fn(rank, *args)
    dist.destroy_process_group()
    return result


def run(
    fn,
    world_size,
    backend=None,
    *args,
    timeout=timedelta(seconds=60),
    env=None,
    within=100,
    placement=None,
):
    """Runs `fn(rank, *args)` in an initialised process per rank, and returns results by rank."""
    with Job(world_size, hosts.placement_for(backend, world_size, placement)) as job:
        job.start_all(_initialised, fn, args, backend, timeout, env=env)
        return job.results(within)


def run_python(program):
    """Runs the source in a new interpreter, which unlike a rank exits as a user's program does."""
    return subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
