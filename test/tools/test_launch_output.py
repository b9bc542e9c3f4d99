"""How dist-c10d launch relays output: promptly, in bounded memory, and without losing control.

A rank that waits for a word on its input, or for a file, shows that what came before was not held.
"""

import contextlib
import fcntl
import os
import pty
import re
import select
import signal
import subprocess
from pathlib import Path

import pytest
from programs import DEADLINE, is_running, python, run, shell, started, wait_until

# For the ranks' scripts: `await NAME` returns once the test has made that file.
AWAIT = 'await() { until [ -e "$1" ]; do sleep 0.01; done; }\n'


def read_some(stream):
    assert select.select([stream], [], [], DEADLINE / 3)[0], "no output came"
    return os.read(stream.fileno(), 1 << 16)


def expect(stream, text):
    seen = b""
    while len(seen) < len(text) and (more := read_some(stream)):
        seen += more
    assert seen == text


def wait_until_full(writer):
    wait_until(lambda: not select.select([], [writer], [], 0)[1])


def small_pipe():
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    return reader, writer


@contextlib.contextmanager
def opened(ends):
    with open(ends[0], "rb", buffering=0) as reader, open(ends[1], "wb", buffering=0) as writer:
        yield reader, writer


@pytest.mark.parametrize(
    "steps",
    [
        [(r"\r10%", b"[0] \r[0] 10%"), (r"\r20%", b"\r[0] 20%"), (r"\n", b"\n")],
        [(r"10%\r", b"[0] 10%\r"), (r"20%\r", b"[0] 20%\r"), (r"\n", b"\n")],
        [(r"hello\nname? ", b"[0] hello\n[0] name? "), (r"thanks\r\n", b"thanks\r\n")],
    ],
    ids=["a bar that starts with a return", "one that ends with it", "a prompt"],
)
def test_an_unfinished_line_is_shown_as_it_goes(steps):
    script = "".join(f"printf %b '{written}'; read word\n" for written, _ in steps)
    with started(*shell(script, ranks=1)) as launcher:
        for _, shown in steps:
            expect(launcher.stdout, shown)
            print(file=launcher.stdin, flush=True)
        assert launcher.stdout.read() == ""


@pytest.mark.parametrize(("rest", "shown"), [("thanks", b"[0] thanks\n"), ("", b"")])
@pytest.mark.parametrize("stream", [1, 2])
def test_an_unfinished_line_gives_way_to_another_rank(stream, rest, shown, tmp_path):
    script = f"""{AWAIT}
if [ $RANK = 0 ]; then printf 'name? '; await answer; echo {rest}
else await prompt; echo news >&{stream}; fi
"""
    with started(*shell(script), cwd=tmp_path, stderr=subprocess.STDOUT) as launcher:
        expect(launcher.stdout, b"[0] name? ")
        (tmp_path / "prompt").touch()
        expect(launcher.stdout, b"\n[1] news\n")
        (tmp_path / "answer").touch()
        assert launcher.stdout.buffer.read() == shown


def test_every_rank_gets_to_show_its_progress():
    with started(*shell("while printf '\\rbar'$RANK; do sleep 0.02; done", ranks=3)) as launcher:
        seen = b""
        while not all(b"bar%d" % rank in seen for rank in range(3)):
            seen += read_some(launcher.stdout)
    for line in seen.split(b"\n"):
        assert re.fullmatch(rb"(\[(\d)\] (\r\[\2\] bar\2)+)?", line)


def test_a_line_that_stdio_cut_in_two_stays_whole(tmp_path):
    (tmp_path / "block").write_text("first\n".ljust(4096, "x"))
    script = f"""{AWAIT}
if [ $RANK = 0 ]; then cat block; await second; echo y; else await first; sleep 0.3; echo news; fi
"""
    with started(*shell(script), cwd=tmp_path) as launcher:
        expect(launcher.stdout, b"[0] first\n")
        (tmp_path / "first").touch()
        expect(launcher.stdout, b"[1] news\n")
        (tmp_path / "second").touch()
        expect(launcher.stdout, b"[0] " + b"x" * 4090 + b"y\n")


@pytest.mark.measures_memory
def test_endless_lines_pass_in_little_memory_and_unmixed():
    size = 200_000_000
    script = f"""
import os, sys, time
for _ in range(200):
    sys.stdout.write("ab"[int(os.environ["RANK"])] * {size // 200})
time.sleep(600)
"""
    left, label = {b"a": size, b"b": size}, b""
    with started(*python(script)) as launcher:
        while any(left.values()):
            for index, piece in enumerate(read_some(launcher.stdout).split(b"\n")):
                label = label if index == 0 else b""
                missing = len("[0] ") - len(label)
                label, text = label + piece[:missing], piece[missing:]
                if text:
                    letter = {b"[0] ": b"a", b"[1] ": b"b"}[label]
                    assert text.count(letter) == len(text)
                    left[letter] -= len(text)
        status = Path(f"/proc/{launcher.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 32_000


@pytest.mark.parametrize(
    ("name", "make_ends", "options"),
    [
        ("TERM", os.pipe, []),
        ("INT", os.pipe, []),
        ("HUP", pty.openpty, []),
        ("TERM", os.pipe, ["--no-label"]),
    ],
)
def test_a_signal_ends_a_launcher_whose_output_is_blocked(name, make_ends, options, tmp_path):
    number = signal.Signals[f"SIG{name}"]
    if signal.getsignal(number) == signal.SIG_IGN:
        pytest.skip(f"the tests were started with SIG{name} ignored")
    command = shell("echo $$ >pid$RANK; exec yes", *options)
    pid_files = [tmp_path / "pid0", tmp_path / "pid1"]
    with (
        opened(make_ends()) as (_, writer),
        started(*command, cwd=tmp_path, stdout=writer, stderr=writer) as launcher,
    ):
        wait_until(lambda: all(file.exists() and file.read_text() for file in pid_files))
        wait_until_full(writer)
        launcher.send_signal(number)
        assert launcher.wait(20) == 128 + number
    assert not any(is_running(int(file.read_text())) for file in pid_files)


@pytest.mark.parametrize("ending", ["read", "signal"])
def test_output_waits_for_its_reader_after_the_ranks_have_ended(ending):
    command = shell("printf %20000s; echo $PPID >&2", ranks=1)
    with opened(small_pipe()) as (reader, writer), started(*command, stdout=writer) as launcher:
        supervisor = int(read_some(launcher.stderr).split()[1])
        wait_until(lambda: not is_running(supervisor))
        wait_until_full(writer)
        if ending == "read":
            launcher.send_signal(signal.SIGUSR1)
            with pytest.raises(subprocess.TimeoutExpired):
                launcher.wait(2.5)
            expect(reader, b"[0] " + b" " * 20000 + b"\n")
            assert launcher.wait(20) == 0
        else:
            launcher.terminate()
            assert launcher.wait(20) == 128 + signal.SIGTERM


def test_errors_are_shown_while_the_output_is_blocked():
    with (
        opened(os.pipe()) as (_, writer),
        started(*shell("yes & read word; echo oops >&2; wait", ranks=1), stdout=writer) as launcher,
    ):
        wait_until_full(writer)
        print(file=launcher.stdin, flush=True)
        expect(launcher.stderr, b"[0] oops\n")


def test_output_that_cannot_be_written_ends_the_job():
    with open("/dev/full", "w") as full:
        result = run(*shell("echo lost; exec sleep 600", ranks=1), stdout=full)
    assert result.returncode == 1
    assert "cannot write the ranks' output: No space left" in result.stderr
