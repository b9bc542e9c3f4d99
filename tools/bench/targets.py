"""What the contenders' figures are held to."""

# ruff: noqa: RUF001 - the table uses the multiplication sign

import math
import operator
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

from contenders import CROWDED_BYTES, WAIT_SECONDS, Figures

KIB, MIB = 1 << 10, 1 << 20

Rounds = list[Figures]

FORM_TITLES = {
    "blocking": "the blocking all-reduce",
    "async": "async-and-wait",
    "functional": "the functional all-reduce",
    "classic": "classic `allreduce().wait()`",
    "send_recv": "`send_recv`",
    "isend_irecv": "`isend` with `irecv`",
}
# For small tensors.
SCRIPTED_LIMITS = {"async": 2, "functional": 2, "classic": 2.5, "send_recv": 2, "isend_irecv": 3}
# The door, its title, its limit, and the forms that it has.
EAGER_LIMITS = [
    ("eager", "from eager Python", 2, list(FORM_TITLES)),
    ("torch", "through torch.distributed", 8, ["blocking", "async", "isend_irecv"]),
    ("c10d", "through `_c10d_functional`", 8, ["functional"]),
]


class Row(NamedTuple):
    measure: str
    figure: str
    target: str
    met: bool | None


class Measure(NamedTuple):
    contenders: list[str]
    rows: Callable[..., Iterator[Row]]
    """Takes the rounds of `contenders`, in that order."""


def size_of(key: str) -> int:
    return int(key.split()[1])


def size_label(size: int) -> str:
    unit, name = (MIB, "MiB") if size >= MIB else (KIB, "KiB") if size >= KIB else (1, "B")
    return f"{size / unit:g} {name}"


def median_figures(rounds: Rounds) -> Figures:
    return {key: statistics.median(figures[key] for figures in rounds) for key in rounds[0]}


def paired(combine: Callable[[float, float], float], first: Rounds, second: Rounds) -> Rounds:
    """Combines figures round by round, for the calls that both have.

    A machine's speed can change between rounds, and the ratio of two medians may then set one
    contender's fast round against the other's slow one.
    """
    return [
        {key: combine(ours[key], theirs[key]) for key in ours if key in theirs}
        for ours, theirs in zip(first, second, strict=True)
    ]


def ratios(top: Rounds, bottom: Rounds, least: int = 0, most: float = math.inf) -> Figures:
    """The median ratios at sizes from `least` to `most`."""
    by_call = median_figures(paired(operator.truediv, top, bottom))
    return {key: value for key, value in by_call.items() if least <= size_of(key) <= most}


def worst_ratio(measure: str, by_call: Figures, limit: float) -> Iterator[Row]:
    if by_call:
        key = max(by_call, key=by_call.__getitem__)
        figure = f"{by_call[key]:.2f}× at worst ({key.split()[0]}, {size_label(size_of(key))})"
        yield Row(measure, figure, f"at most {limit}×", by_call[key] <= limit)


def ratio(
    measure: str, ours: Rounds, theirs: Rounds, key: str, unit: str, limit: float | None
) -> Row:
    value = median_figures(paired(operator.truediv, ours, theirs))[key]
    our_time, their_time = median_figures(ours)[key], median_figures(theirs)[key]
    figure = f"{value:.2f}× ({our_time:.1f} against {their_time:.1f} {unit})"
    if limit is None:
        return Row(measure, figure, "none", None)
    return Row(measure, figure, f"at most {limit}×", value <= limit)


def script_against_gloo(script: Rounds, stock: Rounds) -> Iterator[Row]:
    for sizes, least, most, target in [
        ("to 4 KiB", 0, 4 * KIB, 100),
        ("at 64 KiB", 64 * KIB, 64 * KIB, 50),
        ("at 1 to 4 MiB", MIB, 4 * MIB, 5),
        ("at 16 to 64 MiB", 16 * MIB, 64 * MIB, 3),
    ]:
        if speed_ups := ratios(stock, script, least, most).values():
            worst = min(speed_ups)
            measure = f"all-reduce from script against stock Gloo, {sizes}"
            yield Row(
                measure, f"{worst:.1f}× faster at worst", f"{target}× faster", worst >= target
            )


def of_loop(rounds: Rounds, name: str, form: str | None = None) -> Rounds:
    """The times of one of call_forms.py's loops, keyed as `form`'s so that they pair with those."""
    return [
        {
            f"{form or name} {size_of(key)}": time
            for key, time in figures.items()
            if key.split()[0] == name
        }
        for figures in rounds
    ]


def scripted_forms(rounds: Rounds) -> Iterator[Row]:
    for form, small_limit in SCRIPTED_LIMITS.items():
        times, blocking = of_loop(rounds, form), of_loop(rounds, "blocking", form)
        measure = f"from script, {FORM_TITLES[form]} over the blocking all-reduce"
        small = ratios(times, blocking, most=4 * KIB)
        yield from worst_ratio(f"{measure}, to 4 KiB", small, small_limit)
        if form == "functional":
            times = paired(operator.sub, times, of_loop(rounds, "allocation", form))
            measure += ", allocation aside"
        yield from worst_ratio(f"{measure}, from 1 MiB", ratios(times, blocking, MIB), 1.2)


def eager_forms(rounds: Rounds) -> Iterator[Row]:
    for door, title, limit, forms in EAGER_LIMITS:
        for form in forms:
            extra = paired(
                operator.sub, of_loop(rounds, f"{door}:{form}", form), of_loop(rounds, form)
            )
            measure = f"{title}, what {FORM_TITLES[form]} adds to script's, over `x.add_(y)`"
            yield from worst_ratio(measure, ratios(extra, of_loop(rounds, "add_", form)), limit)


def bfloat16(halves: Rounds, floats: Rounds) -> Iterator[Row]:
    yield from worst_ratio(
        "time of a bfloat16 all-reduce over float32's", ratios(halves, floats), 1.5
    )


def crowded(ours: Rounds, openmpi: Rounds) -> Iterator[Row]:
    key = f"all_reduce {CROWDED_BYTES}"
    measure = "4 ranks on 2 cores: time of a 4 KiB all-reduce over Open MPI's"
    yield ratio(measure, ours, openmpi, key, "µs", 2)


def script_overhead(script: Rounds, cpp: Rounds) -> Iterator[Row]:
    key = min(script[0], key=size_of)
    extra = median_figures(paired(operator.sub, script, cpp))[key]
    from_script, from_cpp = median_figures(script)[key], median_figures(cpp)[key]
    figure = f"{extra:+.2f} µs ({from_script:.2f} against {from_cpp:.2f} µs)"
    yield Row(
        "a call from script over the same call from C++", figure, "at most +0.5 µs", extra <= 0.5
    )


def package_overhead(rounds: Rounds) -> Iterator[Row]:
    extra = statistics.median(figures["package"] - figures["C++"] for figures in rounds)
    times = median_figures(rounds)
    figure = f"{extra:+.2f} µs ({times['package']:.2f} against {times['C++']:.2f} µs)"
    yield Row(
        "a call in a package over the same call from C++", figure, "at most +2 µs", extra <= 2
    )


def package_checks(rounds: Rounds) -> Iterator[Row]:
    for loader in ("our loader", "torch's loader"):
        extra = statistics.median(figures[loader] - figures["unchecked"] for figures in rounds)
        measure = f"checking a package's three inputs, under {loader}"
        yield Row(measure, f"{extra:+.2f} µs", "at most +2 µs", extra <= 2)


def growth(rounds: Rounds) -> Iterator[Row]:
    for case, title in [
        ("collectives", "pending collectives"),
        ("receives", "pending receives, sent in reverse"),
        ("batch", "exchanges in one `batch_isend_irecv`"),
    ]:
        ours, torchs = (
            statistics.median(
                f[f"{case} 100000 {door}"] / f[f"{case} 10000 {door}"] for f in rounds
            )
            for door in ("ours", "torch.distributed")
        )
        figure = f"{ours:.1f}× ({torchs:.1f}× through torch.distributed)"
        yield Row(
            f"time of 100,000 over 10,000 {title}", figure, "at most 15×", max(ours, torchs) <= 15
        )


def shard_set(led: Rounds, launched: Rounds) -> Iterator[Row]:
    for kind in ("script", "package"):
        ours, base = median_figures(led)[kind], median_figures(launched)[kind]
        yield Row(
            f"a call of a {kind} through `load_sharded`, less the same under `dist-c10d launch`",
            f"{ours - base:.1f} µs ({ours:.1f} and {base:.1f})",
            "at most 10 µs",
            ours - base <= 10,
        )


def gloo_against_stock(ours: Rounds, stock: Rounds) -> Iterator[Row]:
    measure = "time of an all-reduce on our `gloo` over stock Gloo's"
    yield from worst_ratio(f"{measure}, any size", ratios(ours, stock), 1.5)
    yield from worst_ratio(f"{measure}, from 16 MiB", ratios(ours, stock, 16 * MIB), 1.1)


def demo(whole: Rounds, stripped: Rounds) -> Iterator[Row]:
    measure = "the demo's time per token over that with the collectives left out"
    yield ratio(measure, whole, stripped, "ms per token", "ms", 1.1)


def smollm(whole: Rounds, stripped: Rounds) -> Iterator[Row]:
    measure = "SmolLM2's time per token from packages over that with the collectives left out"
    yield ratio(measure, whole, stripped, "ms per token", "ms", 1.05)


def against_transformers(ours: Rounds, theirs: Rounds) -> Iterator[Row]:
    measure = "SmolLM2's time per token from packages over transformers' own on stock Gloo"
    yield ratio(measure, ours, theirs, "ms per token", "ms", None)


def waiting(ours: Rounds) -> Iterator[Row]:
    percent = median_figures(ours)["percent of a core"]
    yield Row(
        f"a rank that waits for {WAIT_SECONDS} s",
        f"{percent:.2f}% of a core",
        "under 1%",
        percent < 1,
    )


def ddp(ours: Rounds, stock: Rounds) -> Iterator[Row]:
    measure = "time of a DDP step with 16 MiB of gradients over stock Gloo's"
    yield ratio(measure, ours, stock, "ms per step", "ms", None)


def trainer(ours: Rounds, python: Rounds) -> Iterator[Row]:
    measure = "time of that step from C++, with `DataParallel`, over DDP's on our backend"
    yield ratio(measure, ours, python, "ms per step", "ms", None)


def exchange(openmpi: Rounds, mpich: Rounds) -> Iterator[Row]:
    ours = of_loop(openmpi, "ours")
    theirs = paired(min, of_loop(openmpi, "MPI", "ours"), of_loop(mpich, "MPI", "ours"))
    for key in ours[0]:
        size = size_label(size_of(key))
        measure = f"time of `functional.exchange` of {size} over the same with the faster MPI"
        yield ratio(measure, ours, theirs, key, "µs", 1)


MEASURES = {
    "script": Measure(["script", "stock gloo"], script_against_gloo),
    "forms": Measure(["scripted forms"], scripted_forms),
    "eager": Measure(["eager forms"], eager_forms),
    "bfloat16": Measure(["bfloat16", "float32"], bfloat16),
    "crowded": Measure(["crowded shm", "crowded openmpi"], crowded),
    "overhead": Measure(["script", "float32"], script_overhead),
    "package": Measure(["package"], package_overhead),
    "inputs": Measure(["package checks"], package_checks),
    "set": Measure(["shard set", "launched shards"], shard_set),
    "growth": Measure(["growth"], growth),
    "gloo": Measure(["gloo", "stock gloo"], gloo_against_stock),
    "demo": Measure(["demo", "demo without collectives"], demo),
    "smollm": Measure(["smollm", "smollm without collectives"], smollm),
    "transformers": Measure(["smollm", "transformers"], against_transformers),
    "waiting": Measure(["waiting"], waiting),
    "ddp": Measure(["ddp", "ddp on stock gloo"], ddp),
    "trainer": Measure(["trainer", "ddp"], trainer),
    "exchange": Measure(["openmpi exchange", "mpich exchange"], exchange),
}


def judge(names: list[str], samples: dict[str, Rounds]) -> Iterator[Row]:
    for name in names:
        contenders, rows = MEASURES[name]
        if missing := [contender for contender in contenders if contender not in samples]:
            yield Row(name, f"not measured: no figures for {', '.join(missing)}", "", None)
        else:
            yield from rows(*(samples[contender] for contender in contenders))
