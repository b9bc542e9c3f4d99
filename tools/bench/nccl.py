"""Times our calls on GPUs beside the same calls on a raw ProcessGroupNCCL, from eager Python.

Each figure is rank 0's median over rounds in which the two take turns. "launch" is the time that a
call takes the host, and "total" lasts until the GPU has finished a run of them. The last lines
show what comparing the calls adds to a launch.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import dist_c10d as dist

Call = Callable[[], object]
SIZES = [8, 4 << 10, 1 << 20, 64 << 20]
c10d: Any = torch.distributed.distributed_c10d


def options(kind: str, *, is_async: bool = False) -> Any:
    made = getattr(c10d, kind)()
    made.asyncOp = is_async
    return made


def contenders(raw: Any, size: int) -> dict[str, tuple[Call, Call]]:
    """Ours and the raw one, for a tensor of `size` bytes from each member."""
    x = torch.zeros(size // 4, device="cuda")
    whole = x.repeat(dist.get_world_size())
    reduce, later = options("AllreduceOptions"), options("AllreduceOptions", is_async=True)
    gather, scatter = options("AllgatherOptions"), options("ReduceScatterOptions")
    broadcast = options("BroadcastOptions")

    def start_and_wait() -> None:
        work = dist.all_reduce(x, async_op=True)
        assert work is not None
        work.wait()

    return {
        "all_reduce": (lambda: dist.all_reduce(x), lambda: raw.allreduce([x], reduce)),
        "all_reduce, async": (start_and_wait, lambda: raw.allreduce([x], later).wait()),
        "broadcast": (lambda: dist.broadcast(x, 0), lambda: raw.broadcast([x], broadcast)),
        "all_gather": (
            lambda: dist.all_gather_into_tensor(whole, x),
            lambda: raw._allgather_base(whole, x, gather),
        ),
        "reduce_scatter": (
            lambda: dist.reduce_scatter_tensor(x, whole),
            lambda: raw._reduce_scatter_base(x, whole, scatter),
        ),
    }


def time_calls(call: Call, count: int) -> tuple[float, float]:
    """Microseconds for each: to launch it, and in total."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(count):
        call()
    launched = time.perf_counter()
    torch.cuda.synchronize()
    return (launched - start) * 1e6 / count, (time.perf_counter() - start) * 1e6 / count


def time_launches(call: Call, count: int) -> float:
    """Microseconds for each, behind a busy stream, so that no kernel takes the host's time."""
    dist.barrier()
    torch.cuda._sleep(count * 400_000)
    start = time.thread_time()
    for _ in range(count):
        call()
    elapsed = time.thread_time() - start
    torch.cuda.synchronize()
    return elapsed * 1e6 / count


def cost_of_checks(arguments: argparse.Namespace) -> list[str]:
    checked = dist.new_group()
    os.environ["DIST_C10D_CHECK_NCCL"] = "0"
    groups = checked, dist.new_group()
    x, y = torch.zeros(2, 2, device="cuda")
    rank, size = dist.get_rank(), dist.get_world_size()
    calls: dict[str, Callable[[dist.ProcessGroup], object]] = {
        "all_reduce": lambda group: dist.all_reduce(x, group=group),
        "send_recv": lambda group: dist.send_recv(
            x, (rank + 1) % size, y, (rank - 1) % size, group
        ),
    }
    lines = [f"{'':28}{'checked':>10}{'not':>10}{'added':>10}"]
    for name, call in calls.items():
        rounds = []
        for turn in range(1 + 10 * arguments.rounds):
            order = -1 if turn % 2 else 1
            times = [time_launches(partial(call, g), arguments.calls) for g in groups[::order]]
            with_checks, without = times[::order]
            rounds.append((with_checks, without, with_checks - without))
        medians = map(statistics.median, zip(*rounds[1:], strict=True))
        lines.append(f"{name:28}" + "".join(f"{median:10.2f}" for median in medians))
    return lines


def run_rank(rank: int, arguments: argparse.Namespace, folder: str) -> None:
    size = arguments.ranks
    if size > torch.cuda.device_count():
        # NCCL lets ranks share a GPU if it takes them to be on different hosts.
        os.environ.update(NCCL_HOSTID=str(rank), NCCL_SOCKET_IFNAME="lo", NCCL_NET="Socket")
    dist.init_process_group(init_method=f"file://{folder}/ours", rank=rank, world_size=size)
    torch.cuda.set_device(rank % torch.cuda.device_count())
    c10d.init_process_group("nccl", f"file://{folder}/raw", rank=rank, world_size=size)
    raw = c10d._get_default_group()._get_backend(torch.device("cuda"))
    lines = [
        f"{size} x {torch.cuda.get_device_name()}, torch {torch.__version__}; µs for each call",
        f"{'':18}{'bytes':>10}{'launch':>10}{'raw':>10}{'total':>10}{'raw':>10}",
    ]
    for size_in_bytes in arguments.sizes:
        count = arguments.calls if size_in_bytes <= 1 << 20 else max(arguments.calls // 10, 1)
        for name, pair in contenders(raw, size_in_bytes).items():
            # The first round connects, and is left out.
            rounds = [
                [time_calls(call, count) for call in pair] for _ in range(1 + arguments.rounds)
            ]
            medians = (
                statistics.median(times[who][what] for times in rounds[1:])
                for what in (0, 1)
                for who in (0, 1)
            )
            lines.append(f"{name:18}{size_in_bytes:10}" + "".join(f"{m:10.1f}" for m in medians))
    lines += cost_of_checks(arguments) if size > 1 else []
    if rank == 0:
        print("\n".join(lines))
    c10d.destroy_process_group()
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=max(torch.cuda.device_count(), 2))
    parser.add_argument("--sizes", type=int, nargs="*", default=SIZES, help="in bytes")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--calls", type=int, default=200, help="in a round; a tenth above 1 MiB")
    arguments = parser.parse_args()
    if arguments.ranks < 1 or torch.cuda.device_count() == 0:
        parser.error("it needs a GPU, and --ranks must be at least 1")
    with tempfile.TemporaryDirectory() as folder:
        # As daemons, the ranks end when this process is interrupted.
        torch.multiprocessing.spawn(run_rank, (arguments, folder), arguments.ranks, daemon=True)


if __name__ == "__main__":
    main()
