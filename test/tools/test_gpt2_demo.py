"""The demo: the real weights against transformers, and the server's manners on a tiny model."""

import contextlib
import itertools
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from demos import DEMO, PROMPT, as_line, greedy, read_answer
from programs import ROOT, Lines, is_running, output_of, process_stat, run, started, wait_until

import dist_c10d as dist
from support import processes

transformers = pytest.importorskip("transformers", reason="the demo needs transformers")
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "examples/gpt2")
    patch.syspath_prepend(ROOT / "tools/bench")
    patch.syspath_prepend(ROOT / "test/faults")
    from namespaces import ADDRESSES, two_hosts
    from sharded_gpt2 import save_shards
    from strip_collectives import collectives_left_out

MODEL = "distilbert/distilgpt2"
TINY_CONTEXT = 4096


def launch(folder, ranks, tokens):
    return ["dist-c10d", "launch", "-n", ranks, "gpt2_server", folder, tokens]


@pytest.fixture(scope="module")
def real():
    """The model, its tokenizer and its 32 tokens after PROMPT."""
    try:
        gpt2 = transformers.GPT2LMHeadModel.from_pretrained(MODEL)
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} could not be fetched: {error}")
    return gpt2, tokenizer, greedy(gpt2, tokenizer.encode(PROMPT), 32)


@pytest.fixture(scope="module")
def tiny():
    """Random weights, in sizes that 3 ranks divide nowhere. It never ends a text by itself."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 101, "n_embd": 40, "n_head": 5, "n_inner": 50, "n_layer": 2}
    config = transformers.GPT2Config(
        **sizes, n_positions=TINY_CONTEXT, bos_token_id=0, eos_token_id=101
    )
    gpt2 = transformers.GPT2LMHeadModel(config).eval()
    for parameter in gpt2.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    return gpt2


@pytest.fixture(scope="module")
def tiny_shards(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    save_shards(tiny, 3, folder)
    return folder


@pytest.fixture
def large_folder(tmp_path):
    """pytest would keep the real shards, hundreds of megabytes, for several runs."""
    yield tmp_path
    shutil.rmtree(tmp_path)


class Servers:
    def __init__(self, launcher):
        self.launcher = launcher
        self.lines = Lines(launcher.stdout)
        ids = dict(next(self.lines).split() for _ in range(3))
        self.pids = [int(ids[f"[{rank}]"]) for rank in range(3)]
        assert next(self.lines) == "[0] ready"

    def send(self, text):
        self.launcher.stdin.write(text)
        self.launcher.stdin.flush()

    def end(self):
        """The launcher's status and error output."""
        return self.launcher.wait(30), self.launcher.stderr.read()


@contextlib.contextmanager
def serving(shards, tokens=8, variables=""):
    script = f'echo $$; {variables} exec gpt2_server "$0" {tokens}'
    with started("dist-c10d", "launch", "-n", 3, "--grace", 20, "sh", "-c", script, shards) as job:
        yield Servers(job)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_32_greedy_tokens_equal_those_of_transformers(real, ranks, large_folder):
    gpt2, tokenizer, expected = real
    save_shards(gpt2, ranks, large_folder)
    output = output_of(*launch(large_folder, ranks, 32), input=as_line(tokenizer.encode(PROMPT)))
    assert len(expected) == 32
    assert read_answer(output.splitlines()) == expected


def test_the_demo_prints_text_and_speed(real):
    gpt2, tokenizer, expected = real
    other = "猫と犬と猫と犬と"
    output = output_of(*DEMO, "-", input=f"{PROMPT}\n\n{other}\n", deadline=110)
    assert output.startswith(f"{PROMPT}{tokenizer.decode(expected)}\n[done: 32 tokens, ")
    assert "[refused: " in output
    assert other + tokenizer.decode(greedy(gpt2, tokenizer.encode(other), 32)) in output
    assert output.endswith(" ms per token]\n")


def test_more_ranks_than_heads_are_refused(tiny, tmp_path):
    with pytest.raises(ValueError, match="1 to 5 ranks, not 6"):
        save_shards(tiny, 6, tmp_path)


def test_torchrun_starts_the_server(tiny, tiny_shards):
    # Every rank inherits the input, and only rank 0 may read it.
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=3"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    output = output_of(*torchrun, *loopback, "gpt2_server", tiny_shards, 8, input="1 2 3\n")
    assert read_answer(output.splitlines()) == greedy(tiny, [1, 2, 3], 8)


@pytest.mark.parametrize(
    "mpirun",
    [
        "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo",
        "mpirun.mpich -hosts 127.0.0.1",
    ],
    ids=["openmpi", "mpich"],
)
def test_mpirun_starts_the_server(tiny, tiny_shards, mpirun):
    program, *options = mpirun.split()
    if not shutil.which(program):
        pytest.skip(f"{program} is not installed")
    output = output_of(program, *options, "-n", 3, "gpt2_server", tiny_shards, 8, input="1 2 3\n")
    assert read_answer(output.splitlines()) == greedy(tiny, [1, 2, 3], 8)


def test_prompts_are_served_one_after_another_with_no_python(tiny, tiny_shards):
    with serving(tiny_shards) as servers:
        for prompt in [[5], [100, 0, 33, 34, 67, 68], [5]]:
            servers.send(as_line(prompt))
            assert read_answer(servers.lines) == greedy(tiny, prompt, 8)
        for pid in servers.pids:
            maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
            mapped = {Path(line.split()[-1]).name for line in maps}
            assert "libtorch_cpu.so" in mapped
            assert not [name for name in mapped if "python" in name]
        servers.launcher.stdin.close()
        assert servers.end() == (0, "")


def test_bad_prompts_are_refused_and_the_context_is_kept_to(tiny, tiny_shards):
    with serving(tiny_shards) as servers:
        for bad in ["", "hello", "1 2x", "1 -", "101", "-1", "9" * 30, "1 " * TINY_CONTEXT]:
            servers.send(bad + "\n")
            assert next(servers.lines).startswith("[0] refused a prompt is 1 to 4095 token ids")
        servers.send("1 " * (TINY_CONTEXT - 2) + "\r\n")
        assert read_answer(servers.lines) == greedy(tiny, [1] * (TINY_CONTEXT - 2), 2)


def test_idle_servers_sleep(tiny_shards):
    def processor_seconds(pid):
        return sum(map(int, process_stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")

    with serving(tiny_shards) as servers:
        before = sum(map(processor_seconds, servers.pids))
        time.sleep(1)
        assert sum(map(processor_seconds, servers.pids)) - before < 0.25


def make_busy(servers):
    servers.send("1\n" * 100)
    assert next(servers.lines).startswith("[0] token")


@pytest.mark.parametrize(
    ("target", "busy"), [("launcher", False), ("launcher", True), (0, False), (2, False), (1, True)]
)
def test_sigterm_stops_every_rank_cleanly(tiny_shards, target, busy):
    with serving(tiny_shards, tokens=TINY_CONTEXT) as servers:
        if busy:
            make_busy(servers)
        pid = servers.launcher.pid if target == "launcher" else servers.pids[target]
        os.kill(pid, signal.SIGTERM)
        assert servers.end() == (0, "")


@pytest.mark.parametrize(("victim", "busy"), [(0, False), (2, False), (1, True)])
def test_every_survivor_reports_a_lost_rank(tiny_shards, victim, busy):
    with serving(tiny_shards, tokens=TINY_CONTEXT) as servers:
        if busy:
            make_busy(servers)
        os.kill(servers.pids[victim], signal.SIGKILL)
        status, errors = servers.end()
        assert status == 128 + signal.SIGKILL
        for survivor in {0, 1, 2} - {victim}:
            [report] = [line for line in errors.splitlines() if line.startswith(f"[{survivor}]")]
            assert "gpt2_server: [dist_c10d:PeerLost]" in report
            assert f"rank {victim} (pid {servers.pids[victim]}" in report


def test_on_two_hosts_killed_ranks_are_replaced_and_answers_go_on(tiny, tiny_shards, monkeypatch):
    tokens = 100
    monkeypatch.syspath_prepend(ROOT / "test/faults")
    with two_hosts() as hosts, contextlib.ExitStack() as stack:

        def launch_beside(host):
            place = ["--nnodes", 3, "--node-rank", host.rank, "--master-addr", ADDRESSES[0]]
            launch = ["dist-c10d", "launch", "-n", 1, "--no-pin", "--max-restarts", 1, *place]
            server = ["sh", "-c", f'echo $$ >&2; exec gpt2_server "$0" {tokens}', tiny_shards]
            command = ["nsenter", "--net", "--target", host.pid, *launch, *server]
            env = {"GLOO_SOCKET_IFNAME": None, "OMP_NUM_THREADS": 1}
            return stack.enter_context(started(*command, env=env))

        launchers = [launch_beside(host) for host in hosts]
        pids = [int(launcher.stderr.readline().split()[1]) for launcher in launchers]
        prompts, answers = launchers[0].stdin, Lines(launchers[0].stdout)
        expected = greedy(tiny, [1, 2, 3], tokens)

        print("1 2 3\n" * 2, end="1 2", file=prompts, flush=True)
        first = [next(answers), next(answers)]
        os.kill(pids[2], signal.SIGKILL)
        assert read_answer(itertools.chain(first, answers)) == read_answer(answers) == expected

        os.kill(pids[1], signal.SIGKILL)
        wait_until(lambda: not is_running(pids[1]))
        time.sleep(0.5)
        print(" 3", file=prompts, flush=True)
        assert read_answer(answers) == expected

        os.kill(pids[0], signal.SIGKILL)
        assert next(answers) == "[0] ready"
        print("1 2 3", file=prompts, flush=True)
        assert read_answer(answers) == expected
        prompts.close()
        assert [launcher.wait(30) for launcher in launchers] == [0] * 3
        assert [launcher.stderr.read().count("starting it again") for launcher in launchers] == [
            1
        ] * 3


def test_sigterm_ends_the_wait_for_a_replacement(tiny_shards):
    with serving(tiny_shards, variables="TORCHELASTIC_MAX_RESTARTS=1") as servers:
        os.kill(servers.pids[2], signal.SIGKILL)
        errors = Lines(servers.launcher.stderr)
        waiting = (line for line in errors if "waiting for a replacement" in line)
        assert f"rank 2 (pid {servers.pids[2]}" in next(waiting) + next(waiting)
        servers.launcher.terminate()
        assert servers.launcher.wait(15) == 128 + signal.SIGKILL
        assert not [line for line in errors if line.startswith(("[0]", "[1]"))]


def test_shards_for_another_number_of_ranks_are_refused(tiny_shards):
    result = run(*launch(tiny_shards, 2, 8), input="1\n")
    assert (result.returncode, result.stdout) == (1, "")
    assert "[dist_c10d:WrongShard]" in result.stderr


def save_without_collectives(_rank, gpt2, folder):
    with collectives_left_out():
        save_shards(gpt2, 1, folder)


def test_the_benchmarks_shards_lack_only_the_collectives(tiny, tmp_path):
    with processes.Job(1) as job:  # TorchScript would reuse the classes that it has compiled here.
        job.start(0, save_without_collectives, tiny, tmp_path).result()
    # With one rank the collectives change nothing; and with no group here, any that stayed raises.
    model, tokens = dist.jit.load(tmp_path / "shard0.pt"), torch.tensor([1, 2, 3])
    with torch.no_grad():
        torch.testing.assert_close(
            model(tokens, model.new_cache(), 0),
            tiny(tokens[None]).logits[0, -1],
            atol=1e-4,
            rtol=1e-4,
        )
