"""python -m dist_c10d.diagnose, on the dumps of real processes."""

import json
import os
import re
import signal
import sys
import time

import pytest
import torch
from programs import output_of

import dist_c10d as dist
from dist_c10d import diagnose
from support import processes


def take_part(rank, scenario, folder):
    os.environ["DIST_C10D_TRACE_DIR"] = str(folder)
    dist.init_process_group()
    scenario(rank)
    dist.dump_trace(folder / f"final{rank}.json")


def record(scenario, folder, survivors=(0, 1, 2)):
    with processes.Job(3) as job:
        ranks = job.start_all(take_part, scenario, folder)
        for rank in survivors:
            ranks[rank].result()


@pytest.fixture
def report(monkeypatch, capsys):
    """Runs the command in this process, which saves importing torch again."""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["diagnose", *map(str, arguments)])
        diagnose.main()
        return capsys.readouterr().out

    return run


def rank_1_dawdles(rank):
    for step in range(4):
        if rank == 1 and step == 2:
            time.sleep(1)
        dist.all_reduce(torch.ones(4))
    dist.all_gather([torch.empty(size) for size in (1, 2, 3)], torch.ones(rank + 1))


def test_a_late_rank_is_named_and_the_dumps_are_merged(tmp_path, report):
    record(rank_1_dawdles, tmp_path)
    merged = tmp_path / "merged.trace"
    # The first file is named twice, and must count once.
    dumps = [tmp_path / "final0.json", tmp_path, "--late-ms", 500]
    text = output_of(sys.executable, "-m", "dist_c10d.diagnose", *dumps, "-o", merged)
    heading, finding = text.splitlines()
    assert heading == 'group "world" of ranks 0, 1, 2:'
    assert re.fullmatch(r"  late: rank 1 at 1 of 5 calls, by .* ms at all_reduce #3", finding)

    calls = [event for event in json.loads(merged.read_text())["traceEvents"] if event["ph"] == "X"]
    assert sorted((call["pid"], call["args"]["number"]) for call in calls) == [
        (rank, number) for rank in range(3) for number in range(1, 6)
    ]
    assert report(merged, "--late-ms", 500) == text
    assert "nobody was late, missing or different" in report(merged, "--late-ms", 60000)


def mismatch(tensor, op="sum"):
    dist.barrier()
    with pytest.raises(RuntimeError, match="Mismatch"):
        dist.all_reduce(tensor, op)


def rank_2_takes_the_maximum(rank):
    mismatch(torch.ones(4), "max" if rank == 2 else "sum")


def rank_2_brings_more(rank):
    mismatch(torch.ones(8 if rank == 2 else 4))


@pytest.mark.parametrize(
    ("scenario", "odd_call"),
    [(rank_2_takes_the_maximum, "max Float of 16"), (rank_2_brings_more, "sum Float of 32")],
)
def test_a_different_call_is_shown(tmp_path, report, scenario, odd_call):
    record(scenario, tmp_path)
    text = report(tmp_path)
    assert "[dist_c10d:Mismatch]" in text
    assert (
        "different: #2 was all_reduce sum Float of 16 bytes on ranks 0, 1, "
        f"but all_reduce {odd_call} bytes on rank 2\n"
    ) in text
    assert "missing" not in text


def rank_1_stays_away(rank):
    dist.barrier()
    if rank == 1:
        processes.board().read("gave up.0")
        processes.board().read("gave up.2")
        return
    with pytest.raises(RuntimeError, match="Timeout"):
        dist.all_reduce(torch.ones(4), timeout_ms=1000)
    processes.board().post(f"gave up.{rank}", True)


def test_a_rank_that_never_came_is_named(tmp_path, report):
    record(rank_1_stays_away, tmp_path)
    expected = "missing: rank 1 had not reached all_reduce #2, where ranks 0, 2 waited"
    assert expected in report(tmp_path)


def rank_2_dies(rank):
    with pytest.raises(RuntimeError, match="PeerLost"):
        if rank == 2:
            processes.board().read("ready.0")
            processes.board().read("ready.1")
            os.kill(os.getpid(), signal.SIGKILL)
        processes.board().post(f"ready.{rank}", True)
        dist.barrier()


def test_a_dead_rank_is_named_from_the_automatic_dumps(tmp_path, report):
    record(rank_2_dies, tmp_path, survivors=(0, 1))
    text = report(*tmp_path.glob("rank*.json"))
    assert "[dist_c10d:PeerLost]" in text
    assert "missing: no dump from rank 2\n" in text


def rank_0_waits_for_a_message(rank):
    # Two groups of one name, which must not be taken for one.
    group = dist.new_group([0, 1] if rank < 2 else [2], name="tp")
    if rank == 0:
        with pytest.raises(RuntimeError, match="Timeout"):
            dist.recv(torch.ones(4), 1, group, timeout_ms=50)
    dist.barrier()


def test_groups_are_kept_apart_and_open_messages_shown(tmp_path, report):
    record(rank_0_waits_for_a_message, tmp_path)
    _, pair, single, world = report(tmp_path, "--late-ms", 60000).split('group "')
    assert pair.startswith('tp" of ranks 0, 1:')
    assert re.search(r"unfinished: recv.* of 16 bytes on rank 0", pair)
    assert single == 'tp" of rank 2:\n  nobody was late, missing or different\n'
    assert world == 'world" of ranks 0, 1, 2:\n  nobody was late, missing or different\n'


@pytest.mark.parametrize("content", ["", '{"traceEvents": [', "[]", '{"traceEvents": []}'])
def test_other_files_are_refused(tmp_path, report, content):
    (tmp_path / "other.json").write_text(content)
    with pytest.raises(SystemExit, match=r"other\.json is not a dist_c10d trace dump"):
        report(tmp_path)


def test_absent_dumps_are_refused(tmp_path, report):
    with pytest.raises(SystemExit, match=r"holds no \.json file"):
        report(tmp_path)
    with pytest.raises(SystemExit, match="No such file"):
        report(tmp_path / "absent.json")


def test_users_text_reaches_no_terminal_as_a_command(tmp_path, report):
    text = "a\nb\x1b[2J"

    def dump(_rank):
        dist.barrier(dist.new_group(name=text))
        dist.dump_trace(tmp_path / "dump.json")

    dist.run_local(dump, 1)
    assert 'group "a\\u000ab\\u001b[2J"' in report(tmp_path)
    (tmp_path / text).mkdir()
    with pytest.raises(SystemExit, match=r"a\\u000ab\\u001b"):
        report(tmp_path / text)
