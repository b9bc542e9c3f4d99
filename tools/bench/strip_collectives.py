"""Copies a folder of the demo's shards, with each collective replaced by its input.

The copies do the same arithmetic and give nonsense, so their time is what sharding would cost if
communication were free.
"""

import argparse
from pathlib import Path

import torch

import dist_c10d  # noqa: F401 - the shards hold its classes
import dist_c10d as dist


def strip_collectives(shard: Path, copy: Path) -> None:
    model = dist.jit.load(shard)
    graph = model.forward.graph
    torch._C._jit_pass_inline(graph)
    calls = [node for node in graph.nodes() if node.kind().startswith("dist_c10d::")]
    if not calls:
        raise ValueError(f"{shard} has no collective to leave out")
    for call in calls:
        call.output().replaceAllUsesWith(call.inputsAt(0))
        call.destroy()
    model.save(str(copy))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shards", type=Path)
    parser.add_argument("copies", type=Path)
    arguments = parser.parse_args()
    arguments.copies.mkdir(exist_ok=True)
    for shard in arguments.shards.glob("shard*.pt"):
        strip_collectives(shard, arguments.copies / shard.name)


if __name__ == "__main__":
    main()
