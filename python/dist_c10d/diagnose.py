"""Merges the ranks' trace dumps, and says who was late, missing or different.

Dumps come from `dump_trace`, or from a group that fails while DIST_C10D_TRACE_DIR is set.
Lateness compares the ranks' clocks, so between hosts it is only as good as their agreement.
"""

import argparse
import json
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]

# Members of these calls must pass equally many bytes. The others may have uneven parts.
_EVEN_CALLS = {
    "all_reduce",
    "all_reduce_coalesced",
    "all_gather_into_tensor",
    "broadcast",
    "reduce",
    "reduce_scatter_tensor",
}


class Call(NamedTuple):
    name: str
    description: str
    bytes: int
    start_ms: float
    state: str

    def signature(self) -> str:
        """Equal on members that agree."""
        return self.description + (f" of {self.bytes} bytes" if self.name in _EVEN_CALLS else "")


@dataclass
class GroupHistory:
    """What the dumps hold of one group. Ranks are global, and only those with a dump are keys."""

    name: str
    members: list[int]
    errors: dict[int, str | None] = field(default_factory=dict)
    collectives: dict[int, dict[int, Call]] = field(default_factory=lambda: defaultdict(dict))
    """By number, then by rank."""
    open_messages: list[tuple[int, Call]] = field(default_factory=list)

    def last_number(self, rank: int) -> int:
        return max(
            (number for number, calls in self.collectives.items() if rank in calls), default=0
        )


class Track(NamedTuple):
    """One rank's record of one group: a dump's entry for the group, and its events."""

    group: Json
    events: list[Json]

    def recency(self) -> tuple[bool, float]:
        ends = (event["ts"] + event["dur"] for event in self.events)
        return self.group["error"] is not None, max(ends, default=0)


def _read_tracks(file: Path) -> list[Track]:
    try:
        dump = json.loads(file.read_bytes())
        tracks = {(group["id"], group["rank"]): Track(group, []) for group in dump["groups"]}
        for event in dump["traceEvents"]:
            if event["ph"] == "X":
                tracks[event["args"]["group_id"], event["pid"]].events.append(event)
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{file} is not a dist_c10d trace dump") from error
    return list(tracks.values())


def read_dumps(paths: list[Path]) -> list[Track]:
    """Where a rank has dumped a group more than once, its latest record counts."""
    tracks = []
    for path in paths:
        files = sorted(path.glob("*.json")) if path.is_dir() else [path]
        if not files:
            raise ValueError(f"{path} holds no .json file")
        tracks += [track for file in files for track in _read_tracks(file)]
    tracks.sort(key=Track.recency)
    return list({(track.group["id"], track.group["rank"]): track for track in tracks}.values())


def merge(tracks: list[Track]) -> Json:
    """A dump that has a process for each rank, and in it a thread for each group."""
    merged = []
    for thread, (group, events) in enumerate(tracks, 1):
        place = {"pid": group["rank"], "tid": thread}
        names = {"process_name": f"rank {group['rank']}", "thread_name": group["name"]}
        merged += [
            {"ph": "M", "name": kind, "args": {"name": name}} | place
            for kind, name in names.items()
        ]
        merged += [event | place for event in events]
    return {"traceEvents": merged, "groups": [track.group for track in tracks]}


def histories(tracks: list[Track]) -> list[GroupHistory]:
    by_id: dict[str, GroupHistory] = {}
    for group, events in tracks:
        history = by_id.setdefault(group["id"], GroupHistory(group["name"], group["ranks"]))
        rank = group["rank"]
        history.errors[rank] = group["error"]
        for event in events:
            details = event["args"]
            call = Call(
                event["name"],
                details["call"],
                details["bytes"],
                event["ts"] / 1e3,
                details["state"],
            )
            if details["number"]:
                history.collectives[details["number"]][rank] = call
            elif call.state != "done":
                history.open_messages.append((rank, call))
    return sorted(by_id.values(), key=lambda history: (history.name, history.members))


def _name_ranks(ranks: Iterable[int]) -> str:
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"rank {numbers[0]}" if len(numbers) == 1 else f"ranks {', '.join(numbers)}"


def _ranks_by_text(texts: Iterable[tuple[int, str]]) -> dict[str, list[int]]:
    ranks = defaultdict(list)
    for rank, text in sorted(texts):
        ranks[text].append(rank)
    return ranks


def _failures(group: GroupHistory) -> Iterator[str]:
    errors = ((rank, error) for rank, error in group.errors.items() if error)
    for error, ranks in _ranks_by_text(errors).items():
        yield f"failed on {_name_ranks(ranks)}: {error}"


def _different(group: GroupHistory) -> Iterator[str]:
    for number, calls in sorted(group.collectives.items()):
        sides = _ranks_by_text((rank, call.signature()) for rank, call in calls.items())
        if len(sides) > 1 and any(call.state != "done" for call in calls.values()):
            versions = (f"{text} on {_name_ranks(ranks)}" for text, ranks in sides.items())
            yield f"different: #{number} was {', but '.join(versions)}"
            return  # What follows is its echo.


def _missing(group: GroupHistory) -> Iterator[str]:
    if silent := set(group.members) - group.errors.keys():
        yield f"missing: no dump from {_name_ranks(silent)}"
    reached = {rank: group.last_number(rank) for rank in group.errors}
    for number, calls in sorted(group.collectives.items()):
        # If the call ended well, a rank that lacks it only wrote its dump earlier.
        stuck = {rank: call for rank, call in calls.items() if call.state != "done"}
        absent = [rank for rank, last in reached.items() if last < number]
        if stuck and absent:
            place = f"{next(iter(stuck.values())).name} #{number}"
            who, waiting = _name_ranks(absent), _name_ranks(stuck)
            yield f"missing: {who} had not reached {place}, where {waiting} waited"
            return


def _unfinished(group: GroupHistory) -> Iterator[str]:
    for rank, call in group.open_messages:
        yield f"unfinished: {call.description} of {call.bytes} bytes on rank {rank} ({call.state})"


def _late(group: GroupHistory, threshold_ms: float) -> Iterator[str]:
    """Blames a rank for the time by which it came after the middle one of the others."""
    delays = defaultdict(list)
    for number, calls in group.collectives.items():
        *others, (start_ms, last) = sorted((call.start_ms, rank) for rank, call in calls.items())
        delay = start_ms - statistics.median_low(start for start, _ in others) if others else 0
        if delay > threshold_ms:
            delays[last].append((delay, f"{calls[last].name} #{number}"))
    for rank, late in sorted(delays.items(), key=lambda item: -sum(delay for delay, _ in item[1])):
        worst, call = max(late)
        yield (
            f"late: rank {rank} at {len(late)} of {len(group.collectives)} calls, by "
            f"{sum(delay for delay, _ in late):.0f} ms in all and {worst:.0f} ms at {call}"
        )


def findings(group: GroupHistory, late_ms: float) -> list[str]:
    return [
        *_failures(group),
        *_different(group),
        *_missing(group),
        *_unfinished(group),
        *_late(group, late_ms),
    ]


def _printable(text: str) -> str:
    """Names, paths and errors come from users, and must not reach the terminal as commands."""
    return "".join(c if c.isprintable() else f"\\u{ord(c):04x}" for c in text)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m dist_c10d.diagnose", description=__doc__)
    add = parser.add_argument
    add("dumps", nargs="+", type=_path, metavar="DUMP", help="a dump, or a folder of them")
    add(
        "-o",
        "--output",
        type=_path,
        metavar="PATH",
        help="write one trace of all ranks, for Perfetto",
    )
    add(
        "--late-ms",
        type=float,
        default=10,
        metavar="MS",
        help="overlook shorter delays (default: 10)",
    )
    arguments = parser.parse_args()
    try:
        tracks = read_dumps(arguments.dumps)
        if arguments.output:
            arguments.output.write_text(json.dumps(merge(tracks)))
    except (OSError, ValueError) as error:
        sys.exit(_printable(f"diagnose: {error}"))

    groups = histories(tracks)
    if not groups:
        print("The dumps hold no group.")
    for group in groups:
        print(_printable(f'group "{group.name}" of {_name_ranks(group.members)}:'))
        for finding in findings(group, arguments.late_ms) or [
            "nobody was late, missing or different"
        ]:
            print(_printable(f"  {finding}"))


if __name__ == "__main__":
    main()
