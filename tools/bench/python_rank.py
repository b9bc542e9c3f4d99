"""One rank of a contender that runs in Python. Rank 0 prints the figures as JSON."""

import argparse
import json
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed
from call_forms import time_eager_forms, time_scripted_forms
from timing import microseconds_per_call

import dist_c10d as dist


def time_all_reduce(
    loop: Callable[[torch.Tensor, int], None], sizes: list[int], seconds: float
) -> dict[str, float]:
    figures = {}
    for size in sizes:
        tensor = torch.ones(max(size // 4, 1))
        figures[f"all_reduce {tensor.nbytes}"] = microseconds_per_call(
            partial(loop, tensor), seconds
        )
        loop(tensor.fill_(dist.get_rank() + 1), 1)
        if not tensor.eq(sum(range(1, dist.get_world_size() + 1))).all():
            raise RuntimeError(f"the sum of {size} bytes was wrong")
    return figures


def our_loop(tensor: torch.Tensor, calls: int) -> None:
    for _ in range(calls):
        dist.all_reduce(tensor)


def stock_loop(tensor: torch.Tensor, calls: int) -> None:
    for _ in range(calls):
        torch.distributed.all_reduce(tensor)


def time_ddp_step(seconds: float) -> dict[str, float]:
    """Four layers of 1024 by 1024, which have 16 MiB of gradients, on batches of 32."""
    layers = [module for _ in range(4) for module in (torch.nn.Linear(1024, 1024), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    batch = torch.randn(32, 1024)

    def train(steps: int) -> None:
        for _ in range(steps):
            optimizer.zero_grad()
            model(batch).square().mean().backward()
            optimizer.step()

    return {"ms per step": microseconds_per_call(train, seconds) / 1e3}


def time_waiting(seconds: float) -> dict[str, float]:
    """What rank 0 burns, in all its threads, while the others are late."""
    dist.barrier()
    wall, processor = time.perf_counter(), time.process_time()
    if dist.get_rank() != 0:
        time.sleep(seconds)
    dist.all_reduce(torch.ones(1))
    return {
        "percent of a core": 100 * (time.process_time() - processor) / (time.perf_counter() - wall)
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=["script", "forms", "eager", "stock", "ddp", "waiting"])
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--sizes", type=int, nargs="*", default=[])
    parser.add_argument(
        "--torch", nargs=2, metavar=("BACKEND", "URL"), help="for torch.distributed"
    )
    arguments = parser.parse_args()
    sizes, seconds = arguments.sizes, arguments.seconds

    # Whatever is measured, this group keeps the ranks in step.
    world = dist.init_process_group("shm")
    if arguments.torch:
        backend, url = arguments.torch
        torch.distributed.init_process_group(
            backend, url, rank=world.rank(), world_size=world.size()
        )
    figures = {
        "script": lambda: time_all_reduce(dist.jit.script(our_loop), sizes, seconds),
        "forms": lambda: time_scripted_forms(sizes, seconds),
        "eager": lambda: time_eager_forms(sizes, seconds),
        "stock": lambda: time_all_reduce(stock_loop, sizes, seconds),
        "ddp": lambda: time_ddp_step(seconds),
        "waiting": lambda: time_waiting(seconds),
    }[arguments.task]()
    if world.rank() == 0:
        print(json.dumps(figures))
    if arguments.torch:
        torch.distributed.destroy_process_group()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
