"""One rank of across_hosts.py: `TASK BYTES SECONDS COLLECTIVE...`. Rank 0 prints JSON.

The task "stock" times torch.distributed on Gloo. Any other names a backend of ours, and counts the
tensors that the busiest host sends.
"""

import json
import sys
from pathlib import Path
from types import ModuleType

import torch
import torch.distributed
from timing import microseconds_per_call
from virtual_hosts import INTERFACE, address_of

import dist_c10d as dist


def make_call(api: ModuleType, name: str, whole: torch.Tensor, root: int) -> None:
    part = whole.view(dist.get_world_size(), -1)[dist.get_rank()]
    if name == "all_reduce":
        api.all_reduce(whole)
    elif name == "reduce_scatter":
        api.reduce_scatter_tensor(part, whole)
    elif name == "all_gather":
        api.all_gather_into_tensor(whole, part)
    else:
        api.broadcast(whole, root)


def time_stock(name: str, whole: torch.Tensor, seconds: float) -> float:
    # Every rank takes its turn as a broadcast's root, as in the C++ contenders.
    roots = dist.get_world_size() if name == "broadcast" else 1

    def loop(turns: int) -> None:
        for call in range(turns * roots):
            make_call(torch.distributed, name, whole, call % roots)

    return microseconds_per_call(loop, seconds) / roots


def most_tensors_sent(name: str, whole: torch.Tensor) -> float:
    counter = Path(f"/sys/class/net/{INTERFACE}/statistics/tx_bytes")
    before = int(counter.read_text())
    make_call(dist, name, whole, root=0)
    dist.barrier()
    sent = torch.tensor(int(counter.read_text()) - before)
    dist.all_reduce(sent, dist.ReduceOp.MAX)
    return sent.item() / whole.nbytes


def main() -> None:
    task, size, seconds, *collectives = sys.argv[1:]
    world = dist.init_process_group("shm+gloo" if task == "stock" else task)
    whole = torch.zeros(int(size) // 4 // world.size() * world.size())
    if task == "stock":
        url = f"tcp://{address_of(0)}:29501"
        torch.distributed.init_process_group(
            "gloo", url, rank=world.rank(), world_size=world.size()
        )
        figures = {name: time_stock(name, whole, float(seconds)) for name in collectives}
        torch.distributed.destroy_process_group()
    else:
        figures = {name: most_tensors_sent(name, whole) for name in collectives}
    if world.rank() == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
