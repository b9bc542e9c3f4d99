"""Times our calls on shared memory against the fastest peer, for each call and size.

The first run installs Intel MPI and DeepSpeed from PyPI, and Open MPI 5 and MPICH 5 from
conda-forge. Tensors are float32, and there are 2 ranks.
"""

# ruff: noqa: RUF001 - the tables use the multiplication sign

import argparse
import json
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path

from chart import draw_chart
from compare import SIZES, describe_machine, keep_two_cores, print_table, say
from contenders import NotMeasured, launcher
from peers import BEST_PEERS, BUILD, PEERS
from targets import Row, size_label
from turns import COLLECTIVES, FORMS, MESSAGES, Contender, Request

OURS, FUNCTIONAL = "ours", "functional"
# What limits_bench does for each of these calls.
ROUND_TRIP, COPY, EMPTY = "a cache line's round trip", "one copy", "a small `at::empty`"
LIMITS = {ROUND_TRIP: "ping_pong", COPY: "exchange", EMPTY: "all_gather"}

Cell = dict[str, list[float]]
"""For one call and size: the µs per call in each turn, by contender."""
Cells = dict[tuple[str, int], Cell]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench mpi", description=__doc__)
    add, calls = parser.add_argument, [*COLLECTIVES, *MESSAGES]
    add("--calls", nargs="+", choices=calls, default=calls, metavar="NAME", help="of %(choices)s")
    add("--peers", nargs="+", choices=PEERS, default=BEST_PEERS, help="default: %(default)s")
    add("--sizes", nargs="+", type=int, default=SIZES, metavar="BYTES", help="default: 8 to 64 MiB")
    add("--turns", type=int, default=9, help="default: %(default)s")
    add("--seconds", type=float, default=0.01, help="for five batches (default: %(default)s)")
    add("--touched-only", action="store_true", help="leave out the figures for untouched buffers")
    add("--json", type=Path, default=BUILD / "bench/mpi.json", help="default: %(default)s")
    add("--chart", type=Path, default=BUILD / "bench/mpi.svg", help="default: %(default)s")
    arguments = parser.parse_args()
    if arguments.turns < 1 or any(size < 8 or size % 8 for size in arguments.sizes):
        parser.error("--turns must be at least 1, and --sizes multiples of 8")
    return arguments


def measure(
    contenders: dict[str, Contender], call: str, size: int, touches: bool, turns: int
) -> Cell:
    """Each contender gets the better of its two forms, in place and out of place."""
    times: dict[tuple[str, str], list[float]] = defaultdict(list)
    entries = [(name, form) for name in contenders if name not in LIMITS for form in FORMS]
    entries += [(name, FORMS[0]) for name in LIMITS]
    for _ in range(turns):
        entries.reverse()  # Going back and forth cancels a steady drift.
        for name, form in entries:
            if time := contenders[name].time(Request(LIMITS.get(name, call), size, form, touches)):
                times[FUNCTIONAL if form == FUNCTIONAL else name, form].append(time)
    cell: Cell = {}
    for (name, _), each in sorted(times.items(), key=lambda item: statistics.median(item[1])):
        cell.setdefault(name, each)
    return cell


def ratio(top: Iterable[float], bottom: Iterable[float]) -> float:
    """The median over the turns, since the machine may change between one and the next."""
    return statistics.median(a / b for a, b in zip(top, bottom, strict=True))


def against_fastest(cell: Cell, leave_out: str = "") -> tuple[float, str]:
    """Our time over that of the peer that beats us by most, and its name."""
    peers = [name for name in cell if name in PEERS and name != leave_out]
    return max((ratio(cell[OURS], cell[name]), name) for name in peers)


def functional_ratio(cell: Cell) -> float:
    extra = statistics.median(cell[EMPTY])
    return ratio((time - extra for time in cell[FUNCTIONAL]), cell[OURS])


def held_to(measure: str, value: float, limit: float | None, where: str = "") -> Row:
    target, met = ("none", None) if limit is None else (f"at most {limit}×", value <= limit)
    return Row(measure, f"{value:.2f}×{where}", target, met)


def worst(measure: str, by_cell: dict[tuple[str, int], float], limit: float) -> Row:
    call, size = max(by_cell, key=by_cell.__getitem__)
    return held_to(measure, by_cell[call, size], limit, f" ({call}, {size_label(size)})")


def judge(touched: Cells, untouched: Cells) -> Iterator[Row]:
    for title, calls, mean_limit, worst_limit in [
        ("five collectives", COLLECTIVES, 0.8, 1.1),
        ("ping-pong and exchange", MESSAGES, 0.95, 1.2),
    ]:
        keys = [key for key in touched if key[0] in calls]
        if not keys:
            continue
        mean = statistics.geometric_mean(against_fastest(touched[key])[0] for key in keys)
        yield held_to(f"{title} over the fastest peer, geometric mean", mean, mean_limit)
        by_cell = {key: against_fastest(touched[key], leave_out="deepspeed")[0] for key in keys}
        yield worst(f"{title} over the fastest MPI, worst cell", by_cell, worst_limit)
        if untouched:
            mean = statistics.geometric_mean(against_fastest(untouched[key])[0] for key in keys)
            yield held_to(f"{title} on untouched buffers, geometric mean", mean, None)
    if "deepspeed" in (smallest := touched.get(("all_reduce", 8), {})):
        value = ratio(smallest[OURS], smallest["deepspeed"])
        yield held_to("an 8-byte all-reduce over DeepSpeed's", value, 1.5)
    by_cell = {key: functional_ratio(cell) for key, cell in touched.items() if FUNCTIONAL in cell}
    if by_cell:
        yield worst(f"a functional call, less {EMPTY}, over the in-place one", by_cell, 1.4)


def print_cells(cells: Cells) -> None:
    calls = list(dict.fromkeys(call for call, _ in cells))
    print("| Size |", " | ".join([*calls, COPY]), "|\n|---|" + "--:|" * (len(calls) + 1))
    for size in dict.fromkeys(size for _, size in cells):
        row = [size_label(size)]
        for call in calls:
            value, name = against_fastest(cell := cells[call, size])
            figure = f"{value:.2f}×" if value <= 1 else f"**{value:.2f}×** {PEERS[name].title}"
            row.append(f"{in_microseconds(cell[OURS])} ({figure})")
        copies = [time for call in calls for time in cells[call, size][COPY]]
        print("|", " | ".join([*row, in_microseconds(copies)]), "|")


def in_microseconds(times: list[float]) -> str:
    time = statistics.median(times)
    return f"{time:,.{2 if time < 10 else 1 if time < 100 else 0}f}"


def measure_all(arguments: argparse.Namespace) -> tuple[Cells, Cells]:
    commands = {name: PEERS[name].command() for name in arguments.peers}
    commands[OURS] = [*launcher(), "dist-c10d", "bench", "--backend", "shm"]
    commands |= {name: [*launcher(), "limits_bench"] for name in LIMITS}
    keep_two_cores()
    touched: Cells = {}
    untouched: Cells = {}
    with ExitStack() as stack:
        contenders = {
            name: Contender(stack, command, arguments.seconds) for name, command in commands.items()
        }
        for call in arguments.calls:
            say(call)
            for size in arguments.sizes:
                touched[call, size] = measure(contenders, call, size, True, arguments.turns)
                if not arguments.touched_only:
                    untouched[call, size] = measure(contenders, call, size, False, arguments.turns)
    return touched, untouched


def main() -> None:
    arguments = parse_arguments()
    try:
        touched, untouched = measure_all(arguments)
    except NotMeasured as reason:
        raise SystemExit(f"Not measured: {reason}") from None
    rows = list(judge(touched, untouched))
    print_table(rows)
    for title, cells in [("touched", touched), ("untouched", untouched)]:
        if cells:
            print(f"\nOur µs per call on {title} buffers, and that over the fastest peer's:\n")
            print_cells(cells)
    trips = sorted(time for cell in touched.values() for time in cell[ROUND_TRIP])
    low, middle, high = (trips[int(len(trips) * share)] for share in (0.1, 0.5, 0.9))
    print(
        f"\n{ROUND_TRIP}: {middle:.2f} µs, and from {low:.2f} to {high:.2f} in four turns of five"
    )
    print(caption := f"float32, 2 ranks; {describe_machine()}")

    report = {
        title: {f"{call} {size}": cell for (call, size), cell in cells.items()}
        for title, cells in [("touched", touched), ("untouched", untouched)]
    }
    for path in (arguments.json, arguments.chart):
        path.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps({"rows": [row._asdict() for row in rows], **report}))
    times = {
        name: {
            size: statistics.median(cell[name])
            for (call, size), cell in touched.items()
            if call == "all_reduce"
        }
        for name in [*arguments.peers, OURS]
    }
    draw_chart(
        times,
        {key: against_fastest(cell)[0] for key, cell in touched.items()},
        caption,
        arguments.chart,
    )


if __name__ == "__main__":
    main()
