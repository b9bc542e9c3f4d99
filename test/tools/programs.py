"""Runs the project's programs as a user would, with deadlines, and leaves none running."""

import contextlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
DEADLINE = 60


def shell(script, *options, ranks=2):
    """The command that launches a script as ranks."""
    return ["dist-c10d", "launch", "-n", ranks, *options, "--", "sh", "-c", script]


def python(script, *options, ranks=2):
    return ["dist-c10d", "launch", "-n", ranks, *options, sys.executable, "-S", "-c", script]


def run(*command, deadline=DEADLINE, input="", **options):
    """Runs a command to its end, and returns its status and output."""
    with started(*command, **options) as process:
        stdout, stderr = process.communicate(input, timeout=deadline)
    return subprocess.CompletedProcess(command, process.returncode, stdout, stderr)


def output_of(*command, **options):
    result = run(*command, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@contextlib.contextmanager
def started(*command, env=None, **options):
    """Starts a command in a session of its own. A variable that `env` maps to None is removed."""
    variables = {**os.environ, **(env or {})}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    process = subprocess.Popen(
        [str(part) for part in command],
        env={name: str(value) for name, value in variables.items() if value is not None},
        text=True,
        start_new_session=True,
        **{**pipes, **options},
    )
    try:
        yield process
    finally:
        if process.poll() is None:
            # torchrun and mpirun take their ranks along only if they are asked politely.
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


class Lines:
    """Reads a running program's output, line by line."""

    def __init__(self, stream):
        self._lines = queue.SimpleQueue()
        threading.Thread(target=self._read, args=[stream], daemon=True).start()

    def _read(self, stream):
        for line in stream:
            self._lines.put(line.removesuffix("\n"))
        self._lines.put(None)

    def __iter__(self):
        return self

    def __next__(self):
        line = self._lines.get(timeout=DEADLINE)
        if line is None:
            raise StopIteration
        return line


def process_stat(pid):
    """The fields of /proc/PID/stat from the state on, or None if there is no such process."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    except (FileNotFoundError, ProcessLookupError):
        return None


def is_running(pid):
    stat = process_stat(pid)
    return stat is not None and stat[0] != "Z"


def wait_until(condition):
    deadline = time.monotonic() + DEADLINE / 3
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
