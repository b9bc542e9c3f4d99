"""dist-c10d launch, with shell and Python one-liners as ranks."""

import json
import os
import pty
import signal

import pytest
from programs import (
    Lines,
    is_running,
    output_of,
    process_stat,
    python,
    run,
    shell,
    started,
    wait_until,
)

CPUS = sorted(os.sched_getaffinity(0))
needs_two_cpus = pytest.mark.skipif(len(CPUS) < 2, reason="needs two CPUs")

# Each rank prints the ids of itself, a child and a daemon, none of which heeds SIGTERM.
STUBBORN_FAMILY = """
trap '' TERM
sleep 600 & child=$!
daemon=$(setsid sleep 600 >/dev/null 2>&1 & echo $!)
echo $$ $child $daemon
"""


def by_rank(output):
    """What follows the label, for ranks that each print one line."""
    lines = dict(line.split(" ", 1) for line in output.splitlines())
    return [lines[f"[{rank}]"] for rank in range(len(lines))]


def read_pids(lines, ranks=2):
    return [
        int(pid)
        for text in by_rank("\n".join(next(lines) for _ in range(ranks)))
        for pid in text.split()
    ]


def test_ranks_get_torchruns_variables():
    script = "import json, os; print(json.dumps(dict(os.environ)))"
    inherited = {"RANK": 7, "TORCHELASTIC_USE_AGENT_STORE": "True", "KEPT": "yes"}
    ranks = [
        json.loads(text) for text in by_rank(output_of(*python(script, ranks=3), env=inherited))
    ]
    assert len(ranks) == 3
    for rank, variables in enumerate(ranks):
        assert variables["RANK"] == variables["LOCAL_RANK"] == str(rank)
        assert variables["WORLD_SIZE"] == variables["LOCAL_WORLD_SIZE"] == "3"
        assert variables["MASTER_ADDR"] == "127.0.0.1"
        assert variables["MASTER_PORT"] == ranks[0]["MASTER_PORT"]
        assert variables["TORCHELASTIC_USE_AGENT_STORE"] == "False"
        assert variables["KEPT"] == "yes"


@pytest.mark.parametrize("joint", ["-", "_"])
def test_ranks_are_numbered_across_hosts(joint):
    names = "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE GROUP_RANK GROUP_WORLD_SIZE MASTER_ADDR"
    script = "echo $" + " $".join(names.split()) + ' $MASTER_PORT "<$(cat)>"'
    options = ["--nnodes=3", f"--node{joint}rank", 2, f"--master{joint}addr", "head"]
    assert sorted(output_of(*shell(script, *options), input="for rank 0").splitlines()) == [
        "[4] 4 6 0 2 2 3 head 29500 <>",
        "[5] 5 6 1 2 2 3 head 29500 <>",
    ]


def test_a_failed_rank_is_started_again_while_the_others_live():
    script = "echo $TORCHELASTIC_RESTART_COUNT $$; exec sleep 600"
    with started(*shell(script, "--max-restarts", 2, "--grace", 0.1)) as launcher:
        lines = Lines(launcher.stdout)
        _, survivor, _, victim = read_pids(lines)
        for restart in "12":
            os.kill(victim, signal.SIGKILL)
            label, count, pid = next(lines).split()
            victim = int(pid)
            assert (label, count, os.getpgid(victim)) == ("[1]", restart, launcher.pid)
            assert is_running(survivor)
        os.kill(victim, signal.SIGUSR1)
        assert launcher.wait(20) == 128 + signal.SIGUSR1
        assert launcher.stderr.read().count("(Killed); starting it again") == 2


def test_a_failure_that_was_mended_does_not_count(tmp_path):
    script = """
[ $RANK$TORCHELASTIC_RESTART_COUNT = 10 ] && exit 7
[ $RANK = 1 ] && touch mended
until [ -e mended ]; do sleep 0.01; done
"""
    result = run(*shell(script, "--max-restarts", 1), cwd=tmp_path)
    assert result.returncode == 0
    assert "exited with status 7; starting it again" in result.stderr


def test_no_rank_is_started_again_once_another_has_finished(tmp_path):
    script = """
if [ $RANK = 0 ]; then echo $$ >pid; exit 0; fi
until [ -s pid ] && ! kill -0 $(cat pid) 2>/dev/null; do sleep 0.05; done
echo failing; exit 9
"""
    result = run(*shell(script, "--max-restarts", 5), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (9, "[1] failing\n")


def test_no_rank_is_started_again_after_a_signal_to_stop():
    with started(*shell("echo $$; exec sleep 600", "--max-restarts", 5)) as launcher:
        lines = Lines(launcher.stdout)
        read_pids(lines)
        launcher.terminate()
        assert (launcher.wait(20), list(lines)) == (128 + signal.SIGTERM, [])


def test_the_port_is_free():
    script = """
import os, socket
socket.socket().bind((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
print(int(os.environ["MASTER_PORT"]) > 1023)
"""
    assert output_of(*python(script, ranks=1)) == "[0] True\n"


@pytest.mark.parametrize("option", ["--port", "--master-port"])
def test_the_port_can_be_chosen(option):
    assert by_rank(output_of(*shell("echo $MASTER_PORT", f"{option}=29611"))) == ["29611"] * 2


@needs_two_cpus
@pytest.mark.parametrize(
    ("ranks", "options", "chosen_threads", "expected"),
    [
        (2, [], None, [[CPUS[:1], "1"], [CPUS[1:2], "1"]]),
        (3, [], None, [[CPUS[:2], "1"]] * 3),
        (2, [], "1", [[CPUS[:1], "1"], [CPUS[1:2], "1"]]),
        (2, [], "2", [[CPUS[:2], "2"]] * 2),
        (2, ["--no-pin"], None, [[CPUS[:2], None]] * 2),
    ],
    ids=["a core each", "too few cores", "threads that fit", "threads that do not", "opted out"],
)
def test_cores_are_divided(ranks, options, chosen_threads, expected):
    script = """
import json, os
print(json.dumps([sorted(os.sched_getaffinity(0)), os.getenv("OMP_NUM_THREADS")]))
"""
    two_cpus = ["taskset", "-c", f"{CPUS[0]},{CPUS[1]}"]
    command = python(script, *options, ranks=ranks)
    output = output_of(*two_cpus, *command, env={"OMP_NUM_THREADS": chosen_threads})
    assert sorted(json.loads(text) for text in by_rank(output)) == expected


def test_lines_stay_whole_and_on_their_stream():
    script = """
import os
digit = os.environ["RANK"].encode()
for length in [0, 1, 100, 5000, 200000] * 4:
    for stream in (1, 2):
        for piece in (b"%d:" % stream, digit * length, b"\\n"):
            os.write(stream, piece)
os.write(1, b"unfinished")
"""
    result = run(*python(script, ranks=3))
    for rank in range(3):
        for stream, output, last in [(1, result.stdout, ["unfinished"]), (2, result.stderr, [])]:
            lines = [f"{stream}:{str(rank) * n}" for n in [0, 1, 100, 5000, 200000] * 4] + last
            seen = [line for line in output.splitlines() if line.startswith(f"[{rank}]")]
            assert seen == [f"[{rank}] {line}" for line in lines]


def test_labels_can_be_left_out():
    assert output_of(*shell("printf x", "--no-label")) == "xx"


def test_only_rank_0_gets_the_input():
    script = '[ $RANK = 0 ] && sleep 0.2; echo "<$(cat)>"'
    assert by_rank(output_of(*shell(script), input="hello")) == ["<hello>", "<>"]


def test_closed_standard_streams_are_harmless():
    result = run("sh", "-c", '"$@" <&- >&-', "sh", *shell("cat; echo out; echo $RANK >&2"))
    assert (result.returncode, by_rank(result.stderr)) == (0, ["0", "1"])


def test_the_first_failure_gives_the_status_and_the_others_may_report(tmp_path):
    script = """
if [ $RANK = 1 ]; then echo $$ >pid; exit 7; fi
until [ -s pid ] && ! kill -0 $(cat pid) 2>/dev/null; do sleep 0.05; done
echo lost a peer; exit 9
"""
    result = run(*shell(script, "--grace", 30), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (7, "[0] lost a peer\n")
    assert (
        f"rank 1 (pid {int((tmp_path / 'pid').read_text())}) exited with status 7" in result.stderr
    )


def test_a_failure_ends_every_process():
    with started(*shell(STUBBORN_FAMILY + "wait", "--grace", 0.1)) as launcher:
        pids = read_pids(Lines(launcher.stdout))
        os.kill(pids[0], signal.SIGKILL)
        assert launcher.wait(20) == 128 + signal.SIGKILL
        assert not any(map(is_running, pids))
        assert f"rank 0 (pid {pids[0]}) was ended by signal 9" in launcher.stderr.read()


def test_success_leaves_nothing_behind():
    pids = read_pids(iter(output_of(*shell(STUBBORN_FAMILY, "--grace", 0.1)).splitlines()))
    assert len(pids) == 6
    assert not any(map(is_running, pids))


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_launcher_leaves_nothing_behind(kill):
    with started(*shell(STUBBORN_FAMILY + "wait")) as launcher:
        pids = read_pids(Lines(launcher.stdout))
        supervisor = int(process_stat(pids[0])[1])
        wait_until(lambda: os.getpgid(supervisor) == supervisor)
        kill(launcher.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_running, [supervisor, *pids])))


def test_a_reader_that_goes_away_ends_the_job():
    with started(*shell("while echo $$; do sleep 0.01; done; sleep 600", ranks=1)) as launcher:
        [pid] = read_pids(launcher.stdout, ranks=1)
        launcher.stdout.close()
        assert launcher.wait(20) == -signal.SIGPIPE
        wait_until(lambda: not is_running(pid))


@pytest.mark.parametrize("name", ["HUP", "INT", "QUIT", "TERM", "USR1", "USR2"])
def test_signals_are_forwarded(name):
    number = signal.Signals[f"SIG{name}"]
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip(f"the tests were started with SIG{name} ignored")
    script = f"trap 'echo got {name}; exit 0' {name}; echo $$; sleep 600 & wait"
    with started(*shell(script, "--grace", 30)) as launcher:
        lines = Lines(launcher.stdout)
        read_pids(lines)
        launcher.send_signal(number)
        assert sorted(lines) == [f"[0] got {name}", f"[1] got {name}"]
        assert launcher.wait(20) == 0


def test_ranks_that_ignore_sigterm_are_killed():
    with started(*shell(STUBBORN_FAMILY + "wait", "--grace", 0.1)) as launcher:
        pids = read_pids(Lines(launcher.stdout))
        launcher.terminate()
        assert launcher.wait(20) == 128 + signal.SIGKILL
        assert not any(map(is_running, pids))


def test_rank_0_reads_the_terminal_and_ctrl_c_arrives_once():
    script = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
print(input())
signal.sigwait([signal.SIGINT])
print("again" if signal.sigtimedwait([signal.SIGINT], 0.3) else "once")
"""
    keyboard, terminal = pty.openpty()
    # A session's leader gains a controlling terminal by opening one.
    at_terminal = ["sh", "-c", f'exec "$@" <{os.ttyname(terminal)}', "sh"]
    try:
        with started(*at_terminal, *python(script, ranks=1)) as launcher:
            lines = Lines(launcher.stdout)
            os.write(keyboard, b"typed\n")
            assert next(lines) == "[0] typed"
            os.write(keyboard, b"\x03")
            assert list(lines) == ["[0] once"]
            assert launcher.wait(20) == 0
    finally:
        os.close(keyboard)
        os.close(terminal)


@pytest.mark.parametrize("separator", [[], ["--"]])
def test_the_command_gets_its_arguments_as_they_were_given(separator):
    words = ["-n", "3", "--help", "--", "[a,b]", "{}", "", "%%", "++", "--port=x", "a b"]
    result = run("dist-c10d", "launch", "-n1", "--no-label", *separator, "printf", "%s\\n", *words)
    assert result.stdout.splitlines() == words


def test_a_command_that_cannot_run_is_named(tmp_path):
    program = tmp_path / "program"
    missing = run("dist-c10d", "launch", "-n2", program)
    assert missing.returncode == 127
    assert f"cannot run {program}: No such file" in missing.stderr
    program.touch()
    assert run("dist-c10d", "launch", "-n2", program).returncode == 126


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ("true", "how many ranks"),
        ("-n 2", "expected a command"),
        ("-n", "--ranks: 1 required"),
        ("-n 0 true", "--ranks: Value 0 not in range"),
        ("-n two true", "--ranks: Value two"),
        ("-n 2 --port 70000 true", "port: Value 70000 not in range"),
        ("-n 2 --grace nan true", "--grace: nan is not a number"),
        ("-n 2 --no-pin=1 true", "no-pin was given a disallowed flag override"),
        ("-n 2 --nnodes 2 --node-rank 2 true", "--node-rank must be below --nnodes"),
        ("-n 2 --nnodes 40000 true", "at most 65536 ranks"),
        ("-n 2 --max-restarts=-1 true", "--max-restarts: Value -1 not in range"),
        ("-n 2 --nodes 2 true", "unknown option --nodes"),
    ],
)
def test_bad_usage_is_explained(arguments, complaint):
    result = run("dist-c10d", "launch", *arguments.split())
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr
