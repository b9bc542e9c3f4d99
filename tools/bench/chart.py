"""Draws the time of an all-reduce, and that of every call against the fastest peer."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from peers import PEERS
from targets import size_label


def draw_chart(
    all_reduce: dict[str, dict[int, float]],
    ratios: dict[tuple[str, int], float],
    caption: str,
    path: Path,
) -> None:
    """`all_reduce` has each contender's µs by size. `ratios` are by call and size."""
    figure = Figure(figsize=(11, 4.2), layout="constrained")
    left, right = figure.subplots(1, 2)
    for name, times in all_reduce.items():
        label, color = (PEERS[name].title, None) if name in PEERS else ("dist_c10d", "black")
        left.loglog(list(times), list(times.values()), marker=".", label=label, color=color)
    left.set(title="all-reduce", ylabel="µs per call (lower is better)")
    for call in dict.fromkeys(call for call, _ in ratios):
        sizes = [size for each, size in ratios if each == call]
        right.semilogx(sizes, [ratios[call, size] for size in sizes], marker=".", label=call)
    right.axhline(1, color="black", linewidth=0.8)
    right.set(title="against the fastest peer", ylabel="our time / theirs (lower is better)")
    right.set_ylim(bottom=0)
    for axes in (left, right):
        least, most = axes.get_xlim()
        ticks = [size for size in (4 << 4 * step for step in range(9)) if least <= size <= most]
        axes.set_xticks(ticks, map(size_label, ticks))
        axes.minorticks_off()
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize="small")
    figure.supxlabel(caption, fontsize="small")
    # Text stays text, and the same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "dist_c10d"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
