"""The method of measure.cpp: the median of batches, each timed on its slowest rank."""

import statistics
import time
from collections.abc import Callable, Mapping

import torch

import dist_c10d as dist

BATCHES = 5
# Makes as many calls as it is told.
Loop = Callable[[int], object]


def time_batch(run: Loop, calls: int) -> float:
    dist.barrier()
    start = time.perf_counter()
    run(calls)
    elapsed = torch.tensor(time.perf_counter() - start, dtype=torch.float64)
    dist.all_reduce(elapsed, dist.ReduceOp.MAX)
    return elapsed.item()


def calls_in_a_batch(run: Loop, seconds: float) -> int:
    # TorchScript profiles a function in its first run, and optimises it in its second.
    run(1)
    run(1)
    calls = 1
    while any(time_batch(run, calls) < seconds / BATCHES / 2 for _ in range(2)):
        calls *= 2
    return calls


def time_in_turns(loops: Mapping[str, Loop], seconds: float) -> dict[str, float]:
    """Microseconds per call. Taking turns, batch by batch, shows each loop the same machine."""
    calls = {name: calls_in_a_batch(run, seconds) for name, run in loops.items()}
    turns = [
        {name: time_batch(run, calls[name]) for name, run in loops.items()} for _ in range(BATCHES)
    ]
    return {
        name: statistics.median(turn[name] for turn in turns) / calls[name] * 1e6 for name in loops
    }


def microseconds_per_call(run: Loop, seconds: float) -> float:
    return time_in_turns({"alone": run}, seconds)["alone"]
