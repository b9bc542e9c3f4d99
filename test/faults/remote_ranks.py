"""Real processes that do as the test tells them, so that a fault reads as one story:

    with group_of(3, "gloo") as ranks:
        calls = ranks[:2].start(lambda: dist.all_reduce(torch.ones(4)))
        ranks[2].kill()
        calls.fail_with("PeerLost", ranks[2].label)

A rank stays up between calls, and runs them on its main thread. Asserts belong in the test.
"""

import contextlib
import importlib
import io
import marshal
import multiprocessing
import os
import pickle
import signal
import time
import traceback
import types
from dataclasses import dataclass
from datetime import timedelta

import proc_files
import pytest
import torch

import dist_c10d as dist
from support import hosts, processes
from support.board import wait_until

# On request, others: FAULT_BACKENDS=ucx,shm+gloo,shm+ucx. The last two put ranks on hosts in pairs.
on_both_backends = pytest.mark.parametrize(
    "backend", os.environ.get("FAULT_BACKENDS", "shm,gloo").split(",")
)

PATIENCE_SECONDS = 30
# Far beyond any wait of a test, so that no error comes from a timeout by accident.
LONG_TIMEOUT = timedelta(minutes=5)

me = types.SimpleNamespace()
"""Inside a rank: `me.rank`, and whatever one call leaves for the next."""


def _rebuild_function(code, module, defaults, captured):
    cells = tuple(types.CellType(value) for value in captured)
    namespace = vars(importlib.import_module(module))
    return types.FunctionType(marshal.loads(code), namespace, None, defaults, cells)


class _ClosurePickler(pickle.Pickler):
    """Also takes lambdas and nested functions."""

    def reducer_override(self, value):
        if not isinstance(value, types.FunctionType) or "<" not in value.__qualname__:
            return NotImplemented
        captured = [cell.cell_contents for cell in value.__closure__ or ()]
        code = marshal.dumps(value.__code__)
        return _rebuild_function, (code, value.__module__, value.__defaults__, captured)


@dataclass
class Outcome:
    """The times are from time.monotonic, which all processes share."""

    started: float
    ended: float = 0.0
    value: object = None
    kind: str | None = None  # of one of our errors, or else the exception's class
    message: str = ""
    traceback: str = ""

    @property
    def seconds(self):
        return self.ended - self.started


def _serve(rank, test):
    me.rank = rank
    while True:
        fn, args, kwargs = pickle.loads(test.recv_bytes())
        outcome = Outcome(time.monotonic())
        try:
            test.send_bytes(b"started")
            outcome.value = fn(*args, **kwargs)
            outcome.ended = time.monotonic()
        except BaseException as error:
            outcome.ended = time.monotonic()
            outcome.kind = dist.error_kind(error) or type(error).__name__
            outcome.message, outcome.traceback = str(error), traceback.format_exc()
        # A handle that a call returns is of no use to the test.
        if isinstance(outcome.value, torch.ScriptObject):
            outcome.value = None
        test.send_bytes(pickle.dumps(outcome))


class Call:
    """What a rank is doing now."""

    def __init__(self, rank):
        self.rank = rank
        self._outcome = None

    def is_running(self):
        return self._outcome is None and not self.rank.connection.poll()

    def outcome(self, within=PATIENCE_SECONDS):
        self._outcome = self._outcome or pickle.loads(self.rank.receive(within))
        return self._outcome

    def value(self, within=PATIENCE_SECONDS):
        outcome = self.outcome(within)
        assert outcome.kind is None, f"rank {self.rank.rank} raised:\n{outcome.traceback}"
        return outcome.value

    def fail_with(self, kind, *fragments):
        outcome = self.outcome()
        seen = outcome.traceback or f"it returned {outcome.value!r}"
        assert outcome.kind == kind, f"rank {self.rank.rank} should raise {kind}: {seen}"
        for fragment in fragments:
            assert fragment in outcome.message, f"{fragment!r} is not in: {outcome.message}"
        return outcome


class Calls(list):
    def values(self, within=PATIENCE_SECONDS):
        return [call.value(within) for call in self]

    def fail_with(self, kind, *fragments):
        return [call.fail_with(kind, *fragments) for call in self]

    def blocked(self, seconds=0.05):
        """Checks that none has ended after a while."""
        time.sleep(seconds)
        assert all(call.is_running() for call in self), [call.outcome() for call in self]
        return self


class Rank:
    def __init__(self, job, rank, env=None):
        self.job = job
        self.rank = rank
        self.connection, far_end = multiprocessing.Pipe()
        with far_end:
            self.process = job.start(rank, _serve, far_end, env=env)
        self.pid = self.process.pid
        self.label = f"rank {rank} (pid {self.pid} on "

    def receive(self, within):
        assert self.connection.poll(within), f"rank {self.rank} still hangs after {within} s"
        try:
            return self.connection.recv_bytes()
        except (EOFError, ConnectionResetError):
            code = self.process.exit_code()
        raise AssertionError(f"rank {self.rank} ended with code {code}")

    def start(self, fn, *args, **kwargs):
        """Returns once the rank is about to call `fn`."""
        request = io.BytesIO()
        _ClosurePickler(request).dump((fn, args, kwargs))
        self.connection.send_bytes(request.getvalue())
        self.receive(PATIENCE_SECONDS)
        return Call(self)

    def run(self, fn, *args, **kwargs):
        return self.start(fn, *args, **kwargs).value()

    def signal(self, number):
        """Returns when it was sent."""
        now = time.monotonic()
        self.process.signal(number)
        return now

    def kill(self):
        killed_at = self.signal(signal.SIGKILL)
        self.process.exit_code()
        return killed_at

    def stop(self):
        self.signal(signal.SIGSTOP)
        wait_until(lambda: proc_files.is_stopped(self.pid), PATIENCE_SECONDS, "the stop")


class Ranks(list):
    def __getitem__(self, index):
        found = super().__getitem__(index)
        return Ranks(found) if isinstance(index, slice) else found

    def without(self, *ranks):
        return Ranks(member for member in self if member.rank not in ranks)

    def start(self, fn, *args, **kwargs):
        return Calls(member.start(fn, *args, **kwargs) for member in self)

    def run(self, fn, *args, **kwargs):
        return self.start(fn, *args, **kwargs).values()


@contextlib.contextmanager
def processes_of(size, env=None, placement=None):
    """Ranks that have torchrun's variables, changed by `env` or `env(rank)`, and no group."""
    with processes.Job(size, placement) as job:
        yield Ranks(Rank(job, rank, env(rank) if callable(env) else env) for rank in range(size))


@contextlib.contextmanager
def group_of(size, backend, env=None, placement=None, **options):
    """Ranks that have joined the default group."""
    with processes_of(size, env, hosts.placement_for(backend, size, placement)) as ranks:
        ranks.run(join, backend, **options)
        yield ranks


def within(seconds, attempt, tries=4):
    """Checks a promise of promptness. A busy machine can only add to the delay that `attempt`
    measures, so the best of a few tries counts."""
    delays = []
    while len(delays) < tries and min(delays, default=seconds) >= seconds:
        delays.append(attempt())
    assert min(delays) < seconds, f"took {delays} s"


# For ranks to run.


def join(backend, **options):
    dist.init_process_group(backend, **{"timeout": LONG_TIMEOUT, **options})


def total(group=None, count=4, **options):
    """All-reduces 10 ** rank, so that the digits tell who took part: 1101 is ranks 0, 2 and 3."""
    x = torch.full((count,), 10**me.rank)
    dist.all_reduce(x, group=group, **options)
    (value,) = x.unique().tolist()
    return value


def exchange(group=None):
    """Ranks 0 and 1 swap messages, and return 6 and 5."""
    x = torch.empty(1)
    dist.send_recv(torch.tensor([me.rank + 5.0]), 1 - me.rank, x, 1 - me.rank, group)
    return x.item()


def in_child(fn):
    """What `fn` returns in a forked child, or the text of its error."""

    def report():
        signal.alarm(20)
        try:
            sender.send(fn())
        except RuntimeError as error:
            sender.send(str(error))

    receiver, sender = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=report)
    child.start()
    child.join()
    assert child.exitcode == 0
    return receiver.recv()


def state(group="world"):
    handle = dist.ProcessGroup(group)
    return handle.error(), handle.failed_ranks()


def hear_of_a_failure(group="world"):
    """News takes a moment, in which a member may still finish a call that the others gave up."""
    wait_until(dist.ProcessGroup(group).error, PATIENCE_SECONDS / 2, "the group to fail")
