"""A whole job inside one process, for tests and debuggers."""

import threading
from collections.abc import Callable
from typing import TypeVar

from ._native import extension

Result = TypeVar("Result")


def run_local(
    fn: Callable[[int], Result], world_size: int, backend: str | None = None
) -> list[Result]:
    """Runs `fn(rank)` on one thread per rank, and returns the results in rank order.

    Each rank has its own initialised frontend, which its `torch.jit.fork` tasks and backward
    passes share. The first exception aborts the other ranks, and is raised here.
    """
    job = extension.LocalJob(world_size, backend or "auto")
    results: dict[int, Result] = {}

    def run_rank(rank: int) -> None:
        job.run_rank(rank, lambda: results.__setitem__(rank, fn(rank)))

    # Python's own threads, so that debuggers and coverage tools follow them.
    threads = [
        threading.Thread(target=run_rank, args=(rank,), name=f"rank {rank}", daemon=True)
        for rank in range(world_size)
    ]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except BaseException as interruption:
        job.abort(f"run_local was interrupted by {type(interruption).__name__}")
        for thread in threads:
            if thread.is_alive():
                thread.join()
        raise
    job.rethrow_first_error()
    return [results[rank] for rank in range(world_size)]
