"""The demo: the real weights against transformers, and the server's manners on a tiny model."""

import contextlib
import itertools
import os
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from programs import ROOT, Lines, is_running, output_of, process_stat, run, started, wait_until

import dist_c10d as dist

transformers = pytest.importorskip("transformers", reason="the demo needs transformers")

DEMO = [sys.executable, ROOT / "examples/demo.py"]
PROMPT = "Researchers at the university said the new telescope"
TINY_CONTEXT = 512


def greedy(model, prompt, count):
    tokens = torch.tensor([prompt])
    mask = torch.ones_like(tokens)
    end = model.config.eos_token_id
    output = model.generate(
        tokens, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=end
    )
    return output[0, len(prompt) :].tolist()


def continuation(name):
    """A function that gives a prompt and its next 32 tokens, as text."""
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype="float32")
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} could not be fetched: {error}")
    return lambda prompt: prompt + tokenizer.decode(greedy(model, tokenizer.encode(prompt), 32))


@pytest.mark.deadline(300)
def test_the_demo_prints_the_text_of_transformers_and_its_speed():
    continued, other = continuation("distilbert/distilgpt2"), "猫と犬と猫と犬と"
    output = output_of(*DEMO, "-", input=f"{PROMPT}\n\n{other}\n", deadline=280)
    assert output.startswith(f"{continued(PROMPT)}\n[done: 32 tokens, ")
    assert "[refused: " in output
    assert continued(other) in output
    assert output.endswith(" ms per token]\n")


@pytest.mark.on_request
@pytest.mark.deadline(3600)
def test_so_it_does_from_packages():
    continued = continuation("HuggingFaceTB/SmolLM2-135M")
    output = output_of(*DEMO, "--package", PROMPT, deadline=3500)
    assert output.startswith(f"{continued(PROMPT)}\n[done: 32 tokens, ")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tiny")


@pytest.fixture(scope="module")
def tiny(folder):
    """Random weights, in sizes that 3 ranks divide nowhere. It never ends a text by itself."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 101, "n_embd": 40, "n_head": 5, "n_inner": 50, "n_layer": 2}
    config = transformers.GPT2Config(
        **sizes, n_positions=TINY_CONTEXT, bos_token_id=0, eos_token_id=101
    )
    gpt2 = transformers.GPT2LMHeadModel(config).eval()
    for parameter in gpt2.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    gpt2.save_pretrained(folder / "whole")
    output_of("dist-c10d", "shard", folder / "whole", "-n", 3, "-o", folder / "set", "--trace")
    return gpt2


class Server:
    def __init__(self, process):
        self.process = process
        self.lines = Lines(process.stdout)
        assert next(self.lines) == "ready"
        children = Path(f"/proc/{process.pid}/task").glob("*/children")
        self.followers = [int(pid) for each in children for pid in each.read_text().split()]
        self.pids = [process.pid, *self.followers]
        assert len(self.pids) == 3

    def send(self, *words):
        print(*words, file=self.process.stdin, flush=True)

    def answer(self):
        lines = itertools.takewhile(lambda line: not line.startswith("done"), self.lines)
        return [int(line.removeprefix("token ")) for line in lines]

    def end(self):
        """The status and the error output."""
        self.process.stdin.close()
        return self.process.wait(30), self.process.stderr.read()


@contextlib.contextmanager
def serving(folder, tokens=8):
    with started("text_server", folder / "set", tokens) as process:
        yield Server(process)


def test_prompts_are_served_one_after_another_with_no_python(tiny, folder):
    with serving(folder) as server:
        for prompt in [[5], [100, 0, 33, 34, 67, 68], [5]]:
            server.send(*prompt)
            assert server.answer() == greedy(tiny, prompt, 8)
        for pid in server.pids:
            maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
            mapped = {Path(line.split()[-1]).name for line in maps}
            assert "libtorch_cpu.so" in mapped
            assert not [name for name in mapped if "python" in name]
        assert server.end() == (0, "")


def test_bad_prompts_are_refused_and_the_context_is_kept_to(tiny, folder):
    with serving(folder) as server:
        for bad in ["", "hello", "1 2x", "1 -", "101", "-1", "9" * 30, "1 " * TINY_CONTEXT]:
            server.send(bad)
            assert next(server.lines).startswith("refused a prompt is 1 to 511 token ids")
        server.send("1 " * (TINY_CONTEXT - 2) + "\r")
        assert server.answer() == greedy(tiny, [1] * (TINY_CONTEXT - 2), 2)


@pytest.mark.usefixtures("tiny")
def test_an_idle_server_sleeps(folder):
    def processor_seconds(pid):
        return sum(map(int, process_stat(pid)[11:13])) / os.sysconf("SC_CLK_TCK")

    with serving(folder) as server:
        before = sum(map(processor_seconds, server.pids))
        time.sleep(1)
        assert sum(map(processor_seconds, server.pids)) - before < 0.25


@pytest.mark.usefixtures("tiny")
def test_sigterm_stops_every_rank_quietly(folder):
    with serving(folder, tokens=TINY_CONTEXT) as server:
        server.send("1\n" * 100)
        assert next(server.lines).startswith("token")
        server.process.terminate()
        assert server.end() == (-signal.SIGTERM, "")
        wait_until(lambda: not any(map(is_running, server.followers)))


def test_an_answer_goes_on_when_a_follower_is_killed(tiny, folder):
    with serving(folder, tokens=100) as server:
        expected = greedy(tiny, [1, 2, 3], 100)
        server.send("1 2 3\n1 2 3")
        first = int(next(server.lines).split()[1])
        os.kill(server.followers[1], signal.SIGKILL)
        assert [first, *server.answer()] == server.answer() == expected
        os.kill(server.followers[0], signal.SIGKILL)
        server.send("1 2 3")
        assert server.answer() == expected
        status, errors = server.end()
        assert status == 0
        assert all(f"(pid {pid}" in errors for pid in server.followers)


def test_a_folder_that_holds_no_set_is_refused(tmp_path):
    result = run("text_server", tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert "is no shard set" in result.stderr


def test_the_benchmarks_shards_lack_only_the_collectives(tiny, folder):
    script = ROOT / "tools/bench/strip_collectives.py"
    output_of(sys.executable, script, folder / "whole", "-n", 1, "-o", folder / "bare", "--trace")
    # With one rank the collectives change nothing; and with no group here, any that stayed raises.
    model, tokens = dist.jit.load(folder / "bare/shard0.pt"), torch.tensor([[1, 2, 3]])
    with torch.no_grad():
        logits = model(tokens, torch.ones_like(tokens))["logits"]
        torch.testing.assert_close(logits, tiny(tokens).logits, atol=1e-4, rtol=1e-4)
