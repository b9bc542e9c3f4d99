"""A side channel between a test and its processes, which owes nothing to the library."""

import os
import pickle
import time
from pathlib import Path


def wait_until(condition, within, what="the condition"):
    """Polls until `condition()` is true, or raises TimeoutError after `within` seconds."""
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > within:
            raise TimeoutError(f"waited {within} s for {what}")
        # Asking often all through a long wait takes the cores from those that are waited for.
        time.sleep(min(0.002 + waited / 50, 0.02))


class Board:
    """Named notes in a folder. Unlike a lock or a queue, it survives a user that is killed."""

    def __init__(self, folder):
        self.folder = Path(folder)

    def post(self, name, value=None):
        draft = self.folder / f".{name}.{os.getpid()}"
        draft.write_bytes(pickle.dumps(value))
        draft.rename(self.folder / name)

    def has(self, name):
        return (self.folder / name).exists()

    def read(self, name, within=60):
        """Waits for the note, and returns its value."""
        wait_until(lambda: self.has(name), within, f"the note {name!r}")
        return pickle.loads((self.folder / name).read_bytes())

    def meet(self, name, rank, ranks, within=60):
        """A barrier among `ranks`, to be used once per name."""
        self.post(f"{name}.{rank}")
        for other in ranks:
            self.read(f"{name}.{other}", within)
