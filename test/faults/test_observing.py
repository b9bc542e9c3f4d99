"""Statistics, hooks, the profiler and traces tell what happened, faults included."""

import itertools
import json
import os
import time
import warnings

import torch
from remote_ranks import group_of, me, on_both_backends, total

import dist_c10d as dist
from support.board import wait_until

pytestmark = on_both_backends


def stats(name="world"):
    return dist.ProcessGroup(name).stats()


def start_recording():
    me.calls = []
    me.remove_hook = dist.on_completion(None, me.calls.append)


def calls_in(path):
    trace = json.loads(path.read_text())
    return [event for event in trace["traceEvents"] if event["ph"] == "X"], trace["groups"]


def test_stats_count_calls_bytes_and_failures(backend):
    before = time.time_ns()
    with group_of(2, backend) as ranks:
        ranks.run(dist.new_group, name="tp")
        ranks.run(total, count=100)
        ranks.run(total, count=25)
        world, tp = ranks.run(stats), ranks.run(stats, "tp")
        for seen in world:
            assert (seen["calls"], seen["failed_calls"], seen["bytes"]) == (2, 0, 125 * 8)
            assert before <= seen["created_unix_ns"] <= time.time_ns()
        assert tp[0]["calls"] == 0
        assert world[0]["id"] == world[1]["id"] != tp[0]["id"] == tp[1]["id"]

        ranks.start(lambda: total(count=1 + me.rank)).fail_with("Mismatch")
        assert [seen["failed_calls"] for seen in ranks.run(stats)] == [1, 1]


def test_stats_tell_waiting_from_moving(backend):
    with group_of(2, backend) as ranks:
        early = ranks[:1].start(total).blocked(0.6)
        ranks[1].run(total)
        early.values()
        punctual, late = ranks.run(stats)
        assert punctual["waiting_ns"] > 0.4e9 > max(late["waiting_ns"], punctual["moving_ns"])

        ranks.run(total, count=2_000_000)
        assert ranks[0].run(stats)["moving_ns"] > punctual["moving_ns"] + 100_000


def test_a_hook_sees_each_call_until_it_is_removed(backend):
    def talk():
        total(count=3)
        dist.broadcast(torch.ones(5), 0, async_op=True).wait()
        (dist.recv if me.rank else dist.send)(torch.ones(7), 1 - me.rank)
        me.remove_hook()
        total()
        return [(call.name, call.number, call.bytes, call.error) for call in me.calls]

    with group_of(2, backend) as ranks:
        ranks.run(start_recording)
        collectives = [("all_reduce", 1, 24, None), ("broadcast", 2, 20, None)]
        assert ranks.run(talk) == [[*collectives, (end, 0, 28, None)] for end in ("send", "recv")]


def test_a_hook_sees_duration_and_error_and_follows_a_shrink(backend):
    with group_of(2, backend) as ranks:
        ranks[0].run(start_recording)
        waiting = ranks[:1].start(total).blocked(0.3)
        ranks[1].kill()
        (error,) = waiting.fail_with("PeerLost")
        ranks[0].run(lambda: dist.ProcessGroup("world").shrink([1]))
        ranks[0].run(total)
        failed, recovered = ranks[0].run(lambda: me.calls)
        assert ranks[1].label in failed.error
        assert 0.1 < failed.duration.total_seconds() <= error.seconds
        assert (recovered.name, recovered.error) == ("all_reduce", None)


def test_a_hook_that_raises_does_not_fail_the_call(backend):
    def call_with_a_broken_hook():
        warnings.simplefilter("ignore")
        dist.on_completion(None, lambda call: 1 / 0)
        start_recording()
        dist.barrier(async_op=True).wait()
        return total(), len(me.calls)

    with group_of(2, backend) as ranks:
        assert ranks.run(call_with_a_broken_hook) == [(11, 2)] * 2


def scripted_broadcast(x: torch.Tensor):
    dist.broadcast(x, 0)


def test_the_profiler_shows_calls_from_eager_code_and_script(backend):
    def profile():
        scripted = dist.jit.script(scripted_broadcast)
        with torch.autograd.profiler.profile() as profiler:
            total()
            scripted(torch.ones(4))
        return {event.name for event in profiler.function_events}

    with group_of(1, backend) as (rank,):
        assert {"dist_c10d::all_reduce", "dist_c10d::broadcast"} <= rank.run(profile)


def test_a_trace_holds_finished_and_running_calls(backend, tmp_path):
    path = tmp_path / "trace.json"
    name = 'a "quoted" \\ name'
    before = time.time()
    with group_of(3, backend) as ranks:
        ranks[1:].run(dist.new_group, [1, 2], name=name)
        ranks[1:].run(lambda: dist.all_reduce(torch.ones(6), group=name))
        ranks[2].run(lambda: dist.barrier(name, async_op=True))
        time.sleep(0.1)
        ranks[2].run(dist.dump_trace, path)

    (finished, running), groups = calls_in(path)
    assert (finished["name"], finished["pid"]) == ("all_reduce", 2)
    assert before < finished["ts"] / 1e6 <= running["ts"] / 1e6 < time.time()
    group = next(group for group in groups if group["name"] == name)
    assert (group["rank"], group["ranks"], group["error"]) == (2, [1, 2], None)
    assert finished["args"] == {
        "group": name,
        "group_id": group["id"],
        "number": 1,
        "bytes": 24,
        "call": "all_reduce sum Float",
        "state": "done",
    }
    assert (running["name"], running["args"]["state"]) == ("barrier", "running")


def test_a_trace_keeps_only_the_last_calls(backend, tmp_path):
    with group_of(1, backend) as (rank,):
        rank.run(lambda: [dist.barrier() for _ in range(1000)])
        rank.run(dist.dump_trace, tmp_path / "trace.json")
        rank.start(dist.dump_trace, tmp_path / "no/trace").fail_with("InvalidArgument", "no/trace")
    calls, _ = calls_in(tmp_path / "trace.json")
    assert [call["args"]["number"] for call in calls] == list(range(1000 - 255, 1001))


def test_a_trace_of_many_small_calls_has_each_ones_own_time(backend, tmp_path):
    def work():
        for number in range(1, 1001):
            time.sleep(0.2) if (number, me.rank) == (901, 1) else None
            dist.barrier()
        dist.dump_trace(tmp_path / f"{me.rank}.json")

    with group_of(2, backend) as ranks:
        ranks.run(work)
    calls, _ = calls_in(tmp_path / "0.json")
    assert max(calls, key=lambda call: call["dur"])["args"]["number"] == 901
    assert len({call["dur"] for call in calls}) > 5
    for call, following in itertools.pairwise(calls):
        assert 0 < call["dur"] < following["ts"] - call["ts"] + 1


def test_a_trace_that_cannot_be_written_holds_up_no_deadline(backend, tmp_path):
    with group_of(2, backend, {"DIST_C10D_TRACE_DIR": tmp_path}) as ranks:
        os.mkfifo(tmp_path / f"rank0.{ranks[0].pid}.json")  # Opening it waits for a reader.
        ranks.run(dist.new_group, name="tp")
        ranks[0].start(total, "tp", timeout_ms=100).fail_with("Timeout")
        ranks[0].start(total, timeout_ms=100).fail_with("Timeout")


def test_a_failing_group_dumps_its_trace(backend, tmp_path):
    def dump_of(rank):
        path = tmp_path / f"rank{rank.rank}.{rank.pid}.json"
        wait_until(path.exists, 30, path.name)
        return calls_in(path)

    with group_of(3, backend, {"DIST_C10D_TRACE_DIR": tmp_path}) as ranks:
        ranks.run(total)
        assert not list(tmp_path.iterdir())
        waiting = ranks[:1].start(dist.barrier).blocked()
        ranks[2].kill()
        waiting.fail_with("PeerLost")
        for rank, names in (ranks[0], ["all_reduce", "barrier"]), (ranks[1], ["all_reduce"]):
            calls, (group,) = dump_of(rank)
            assert [call["name"] for call in calls] == names
            assert ranks[2].label in group["error"]
