"""Measures dist_c10d beside stock Gloo and against itself, and holds it to its targets.

The contenders take turns on the same two cores, round after round, and each figure is a median over
the rounds. Tensors are float32 and there are 2 ranks, unless a row says otherwise.
`tools/dev bench mpi` compares it with MPI.
"""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from contenders import Contenders, Figures, NotMeasured
from targets import KIB, MEASURES, MIB, Row, judge, median_figures

SIZES = [8, 64, 512, 4 * KIB, 64 * KIB, 256 * KIB, MIB, 4 * MIB, 16 * MIB, 64 * MIB]


def parse_arguments() -> argparse.Namespace:
    outputs = Path(os.environ.get("DIST_C10D_BUILD_DIR", ".")) / "bench"
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        nargs="+",
        choices=MEASURES,
        default=list(MEASURES),
        metavar="NAME",
        help="some of: %(choices)s",
    )
    add("--rounds", type=int, default=3, help="default: %(default)s")
    add(
        "--sizes",
        nargs="+",
        type=int,
        default=SIZES,
        metavar="BYTES",
        help="default: 8 B to 64 MiB",
    )
    add(
        "--seconds",
        type=float,
        default=0.03,
        help="time spent on a figure; slow contenders get a multiple (default: %(default)s)",
    )
    add("--model", default="distilbert/distilgpt2", help="the GPT-2 demo's (default: %(default)s)")
    add(
        "--packages",
        type=Path,
        metavar="FOLDER",
        help="keep SmolLM2's packages here, which take minutes to compile, or reuse those here",
    )
    add(
        "--json",
        type=Path,
        default=outputs / "performance.json",
        metavar="PATH",
        help="default: %(default)s",
    )
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if any(size < 8 or size % 8 for size in arguments.sizes):
        parser.error("--sizes must be multiples of 8, a float32 for each rank")
    return arguments


def say(progress: str) -> None:
    print(progress, file=sys.stderr)


def keep_two_cores() -> None:
    """Confines this process, and so every contender, to one CPU of each of two cores."""
    by_core: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        by_core.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    if len(by_core) < 2:
        say("There is only one core here, so the figures will not mean what their names say.")
    else:
        os.sched_setaffinity(0, list(by_core.values())[:2])


def run_rounds(contenders: Contenders, names: set[str], rounds: int) -> dict[str, list[Figures]]:
    runs = {name: run for name, run in contenders.by_name().items() if name in names}
    samples: dict[str, list[Figures]] = defaultdict(list)
    for number in range(1, rounds + 1):
        # Going back and forth cancels a steady drift in the machine's speed.
        for name in list(runs if number % 2 else reversed(runs)):
            say(f"round {number} of {rounds}: {name}")
            try:
                samples[name] += [runs[name]()]
            except NotMeasured as reason:
                say(f"leaving out {name}: {reason}")
                del runs[name], samples[name]
        runs.pop("waiting", None)  # It is long, and hardly varies.
    return samples


def describe_machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    processor = model.group(1) if model else platform.machine()
    cores = len(os.sched_getaffinity(0))
    return f"{cores} cores of {processor}, torch {importlib.metadata.version('torch')}"


def print_table(rows: list[Row]) -> None:
    print("| Measure | Figure | Target | Met |\n|---|---|---|---|")
    for *cells, met in rows:
        print("|", " | ".join([*cells, {True: "yes", False: "**no**", None: "-"}[met]]), "|")


def main() -> None:
    arguments = parse_arguments()
    keep_two_cores()
    names = {name for measure in arguments.only for name in MEASURES[measure].contenders}
    with tempfile.TemporaryDirectory(prefix="dist-c10d-bench-") as scratch:
        contenders = Contenders(
            arguments.sizes, arguments.seconds, arguments.model, Path(scratch), arguments.packages
        )
        samples = run_rounds(contenders, names, arguments.rounds)

    medians = {name: median_figures(rounds) for name, rounds in samples.items()}
    rows = list(judge(arguments.only, samples))
    caption = f"float32, 2 ranks; {describe_machine()}"
    print_table(rows)
    print(f"\n{caption}. Medians over rounds: {arguments.rounds}.")

    report = {
        "setting": caption,
        "rows": [row._asdict() for row in rows],
        "medians": medians,
        "rounds": samples,
    }
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(report, indent=1) + "\n")
    say(f"Wrote {arguments.json}")
    if left_out := names - medians.keys():
        sys.exit(f"Not measured, for the reasons above: {', '.join(sorted(left_out))}")


if __name__ == "__main__":
    main()
