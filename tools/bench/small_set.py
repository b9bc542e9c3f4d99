"""Saves two shards of a small MLP for shard_set_bench: a set of scripts, and one of packages."""

import sys

import torch
from torch import nn

import dist_c10d as dist

WIDTH = 64

if __name__ == "__main__":
    scripts, packages = sys.argv[1:]
    model = nn.Sequential(
        nn.Linear(WIDTH, 2 * WIDTH, bias=False), nn.ReLU(), nn.Linear(2 * WIDTH, WIDTH, bias=False)
    ).eval()
    for weight in model.parameters():
        nn.init.ones_(weight)
    plan = {"0": "colwise", "2": "rowwise"}
    shards = [dist.shard(model, rank, 2, plan=plan) for rank in range(2)]
    dist.save_sharded(shards, scripts)
    dist.save_sharded(shards, packages, (torch.ones(1, WIDTH),))
