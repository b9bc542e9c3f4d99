"""Lets contenders take turns on the same two cores, a few milliseconds at a time.

A virtual machine's cores move nearer and farther from one second to the next, so only times that
were taken that close together can be compared. turns.h is the other end.
"""

import os
import select
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from contenders import VARIABLES, NotMeasured

# In the order of the enums in case.h and contender.h.
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all"]
MESSAGES = ["ping_pong", "exchange"]
FORMS = ["out of place", "in place", "functional"]
SECONDS_TO_ANSWER = 60


class Request(NamedTuple):
    call: str
    size: int
    form: str
    touches: bool


class Contender:
    """Two ranks that sleep until it is their turn."""

    def __init__(self, stack: ExitStack, command: list[object], seconds: float) -> None:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="dist-c10d-turns-")))
        self.log = folder / "log"
        self.words = [str(word) for word in [*command, "--seconds", seconds, "--turns", folder]]
        self.answers, *self.requests = (
            stack.enter_context(_open_fifo(folder / name)) for name in ("answers", "0", "1")
        )
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                self.words,
                env={**os.environ, **VARIABLES},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        stack.callback(self.stop)

    def time(self, request: Request) -> float | None:
        """In µs per call, over one batch. None if it has no such form of the call."""
        call, size, form, touches = request
        line = f"{[*COLLECTIVES, *MESSAGES].index(call)} {size} {FORMS.index(form)} {touches:d}\n"
        for fifo in self.requests:
            os.write(fifo, line.encode())
        deadline = time.monotonic() + SECONDS_TO_ANSWER
        while not select.select([self.answers], [], [], 1)[0]:
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise NotMeasured(f"{' '.join(self.words)} gave no time:\n{self.log.read_text()}")
        return float(os.read(self.answers, 100)) or None

    def stop(self) -> None:
        for fifo in self.requests:
            os.write(fifo, b"end\n")
        try:
            self.process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            os.killpg(self.process.pid, signal.SIGTERM)
            self.process.wait()


@contextmanager
def _open_fifo(path: Path) -> Iterator[int]:
    os.mkfifo(path)
    fifo = os.open(path, os.O_RDWR)  # Which does not wait for the other end.
    try:
        yield fifo
    finally:
        os.close(fifo)
