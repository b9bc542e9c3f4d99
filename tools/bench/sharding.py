"""The memory and the time that sharding a checkpoint takes, on each of several ranks.

    python tools/bench/sharding.py [--ranks 4] [--folder FOLDER]

Without a folder, it writes a random checkpoint of Llama 3.2 1B's shape, in bfloat16. Each rank runs
in a process of its own, one after the other. The exit status is 1 if a target is missed.
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers

import dist_c10d as dist

MOST_PEAK_RATIO, MOST_PROOF_SECONDS = 1.5, 10


class Result(NamedTuple):
    shard_bytes: int
    peak_bytes: int
    """Resident, above a process that has only imported the model's code."""
    proof_seconds: float
    other_seconds: float


def write_checkpoint(folder: Path) -> None:
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    with torch.device("meta"):
        model: Any = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu").tie_weights()
    for parameter in model.parameters():
        parameter.detach().copy_(torch.randn(parameter.size(-1)))
    model.save_pretrained(folder)


def resident(field: str) -> int:
    (kibibytes,) = re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())
    return int(kibibytes) << 10


def measure(folder: Path, rank: int, size: int) -> Result:
    """The peak is that of the one call, with its proof. The proof is then timed by itself."""
    getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    idle, start = resident("VmRSS"), time.perf_counter()
    shard = dist.shard(folder, rank, size)
    peak, middle = resident("VmHWM") - idle, time.perf_counter()
    dist.plan(folder, size)
    proof = time.perf_counter() - middle
    return Result(
        sum(each.nbytes for each in shard.parameters()), peak, proof, middle - start - proof
    )


def in_new_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--folder", type=Path)
    options = parser.parse_args()
    is_met = True
    with tempfile.TemporaryDirectory() as scratch:
        folder = options.folder or Path(scratch)
        if options.folder is None:
            in_new_process(write_checkpoint, folder)
        for rank in range(options.ranks):
            result = in_new_process(measure, folder, rank, options.ranks)
            ratio = result.peak_bytes / result.shard_bytes
            is_met &= ratio < MOST_PEAK_RATIO and result.proof_seconds < MOST_PROOF_SECONDS
            print(
                f"rank {rank}: shard {result.shard_bytes >> 20} MiB, "
                f"peak {result.peak_bytes >> 20} MiB ({ratio:.2f} times), "
                f"proof {result.proof_seconds:.1f} s, the rest {result.other_seconds:.1f} s",
                flush=True,
            )
    return not is_met


if __name__ == "__main__":
    sys.exit(main())
