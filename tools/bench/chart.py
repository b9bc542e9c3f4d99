"""Draws the time of an all-reduce, and that of every collective against MPI."""

from pathlib import Path

import matplotlib
from contenders import Figures
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from targets import Rounds, median_figures, paired, ratios, size_label, size_of

# Label, colour and line style. The colours stay apart for colour-blind readers.
LINES = {
    "stock gloo": ("stock Gloo, from Python", "#777777", "-"),
    "gloo": ("our gloo, from C++", "#777777", "--"),
    "openmpi": ("Open MPI", "#e69f00", "-"),
    "mpich": ("MPICH", "#cc79a7", "-"),
    "script": ("our shm, from script", "#0072b2", "--"),
    "shm": ("our shm, from C++", "#0072b2", "-"),
}


def series(figures: Figures, collective: str) -> tuple[list[int], list[float]]:
    keys = sorted((key for key in figures if key.split()[0] == collective), key=size_of)
    return [size_of(key) for key in keys], [figures[key] for key in keys]


def draw_all_reduce(axes: Axes, samples: dict[str, Rounds]) -> None:
    for name, (label, color, style) in LINES.items():
        if name in samples:
            axes.loglog(
                *series(median_figures(samples[name]), "all_reduce"),
                style,
                marker=".",
                color=color,
                label=label,
            )
    axes.set(title="all-reduce", ylabel="µs per call (lower is better)")


def draw_against_mpi(axes: Axes, samples: dict[str, Rounds]) -> None:
    by_call = ratios(samples["shm"], paired(min, samples["openmpi"], samples["mpich"]))
    for collective in dict.fromkeys(key.split()[0] for key in by_call):
        axes.semilogx(*series(by_call, collective), marker=".", label=collective)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(title="our shm against the faster MPI", ylabel="our time / theirs (lower is better)")
    axes.set_ylim(bottom=0)


def draw_chart(samples: dict[str, Rounds], caption: str, path: Path) -> None:
    panels = [draw_all_reduce]
    if {"shm", "openmpi", "mpich"} <= samples.keys():
        panels.append(draw_against_mpi)
    figure = Figure(figsize=(5.5 * len(panels), 4.2), layout="constrained")
    for position, draw in enumerate(panels, 1):
        axes = figure.add_subplot(1, len(panels), position)
        draw(axes, samples)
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
