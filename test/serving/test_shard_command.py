"""From a name to an answer: `dist-c10d shard`, and then `load_sharded`."""

import os
import shutil
import signal
import subprocess

import pytest
import torch
from shard_sets import followers_of

import dist_c10d as dist
from dist_c10d.serving import command
from support.errors import raises

transformers = pytest.importorskip("transformers", reason="the command needs transformers")

pytestmark = pytest.mark.deadline(600)

SIZES = {"vocab_size": 101, "hidden_size": 24, "intermediate_size": 20, "num_attention_heads": 4}
CONFIGS = {
    "mixtral": SIZES | {"num_key_value_heads": 2, "num_local_experts": 4},
    "llama": SIZES | {"num_key_value_heads": 2},
    "gpt2": {"vocab_size": 101, "n_embd": 24, "n_head": 4},
    "bert": SIZES,
    "mamba": {"vocab_size": 101, "hidden_size": 16},
}
COMPILED, TRACED = [], ["--trace"]
REFUSALS = (RuntimeError, torch.jit.Error)


@pytest.fixture(autouse=True)
def threads_as_they_were():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def tiny(kind, folder, layers=2):
    torch.manual_seed(0)
    special = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"])
    config = transformers.AutoConfig.for_model(
        kind, **CONFIGS[kind], **special, num_hidden_layers=layers, initializer_range=0.3
    )
    maker = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    model = maker.from_config(config).eval().requires_grad_(False)
    model.save_pretrained(folder)
    return model


def shard(model, folder, *options):
    command.main([str(word) for word in [model, "-n", 2, "-o", folder, *options]])


def mask(length):
    return torch.ones(1, length, dtype=torch.int64)


def assert_continues_as(whole, model, tokens):
    expected = whole(tokens).logits
    for start, end in [(0, 1), (1, 5), (5, 6), (6, 7), (0, tokens.shape[1])]:
        logits = model(tokens[:, start:end], attention_mask=mask(end))["logits"]
        torch.testing.assert_close(logits, expected[:, start:end], atol=2e-3, rtol=1e-3)


def assert_encodes_as(whole, model):
    for batch, length in [(1, 1), (2, 9), (5, 4)]:
        inputs = {
            "input_ids": torch.arange(batch * length).view(batch, length) * 2,
            "attention_mask": torch.arange(length).expand(batch, -1)
            <= torch.arange(batch)[:, None] + 1,
            "token_type_ids": torch.arange(batch * length).view(batch, length) % 2,
        }
        inputs["attention_mask"] = inputs["attention_mask"].long()
        torch.testing.assert_close(model(**inputs), dict(whole(**inputs)), atol=2e-3, rtol=1e-3)


TOKENS = torch.arange(9)[None] * 11


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", TRACED), ("gpt2", TRACED), ("mixtral", COMPILED)],
    ids=["llama", "gpt2", "mixtral"],
)
def test_a_language_model_keeps_its_cache(kind, options, tmp_path):
    whole = tiny(kind, tmp_path / "whole", layers=2 if options else 1)
    shard(tmp_path / "whole", tmp_path / "set", "--context", 12, *options)
    with dist.load_sharded(tmp_path / "set") as model:
        assert_continues_as(whole, model, TOKENS)
        # It has 9 tokens, and room for 12.
        for count, length in [(1, 5), (1, 11), (4, 13), (3, 2)]:
            with pytest.raises(REFUSALS, match=r"attention_mask|must be"):
                model(TOKENS[:, :count], mask(length))
            model.reset()
            model(TOKENS, mask(9))

        pid = followers_of()[1]
        os.kill(pid, signal.SIGKILL)
        for words in (f"rank 1 (pid {pid}", "reset()"):
            with raises("PeerLost", words):
                model(TOKENS[:, :1], mask(10))
        model.reset()
        with pytest.raises(REFUSALS, match="attention_mask"):
            model(TOKENS[:, :1], mask(10))
        model.reset()
        assert_continues_as(whole, model, TOKENS)
    assert_continues_as(whole, dist.load(tmp_path / "set/model.pt"), TOKENS)


@pytest.mark.parametrize("options", [TRACED, pytest.param(COMPILED, marks=pytest.mark.on_request)])
def test_an_encoder_takes_any_batch(options, tmp_path):
    whole = tiny("bert", tmp_path / "whole")
    shard(tmp_path / "whole", tmp_path / "set", *options)
    with dist.load_sharded(tmp_path / "set") as model:
        assert not model.has_state
        assert_encodes_as(whole, model)


def test_what_cannot_be_done_is_refused(tmp_path):
    tiny("mamba", tmp_path / "mamba")
    tiny("gpt2", tmp_path / "gpt2")
    for model, options, words in [
        ("mamba", [], "--no-cache"),
        ("gpt2", ["--context", 5000], "at most 1024"),
        ("absent", [], "absent"),
    ]:
        with pytest.raises(SystemExit, match=words):
            shard(tmp_path / model, tmp_path / "set", *options)
    assert not (tmp_path / "set/manifest.json").exists()


@pytest.mark.on_request
@pytest.mark.deadline(3600)
@pytest.mark.parametrize(
    "name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2", "google-bert/bert-base-uncased"]
)
def test_real_models_give_the_outputs_of_transformers(name, tmp_path):
    is_encoder = "bert" in name
    maker = transformers.AutoModelForMaskedLM if is_encoder else transformers.AutoModelForCausalLM
    try:
        whole = maker.from_pretrained(name, dtype="float32").requires_grad_(False)
    except OSError as error:
        pytest.skip(f"{name} could not be fetched: {error}")
    words = ["dist-c10d", "shard", name, "-n", "2", "-o", tmp_path / "set", "--dtype", "float32"]
    subprocess.run(words, check=True, timeout=3400)
    with dist.load_sharded(tmp_path / "set") as model:
        assert_encodes_as(whole, model) if is_encoder else assert_continues_as(whole, model, TOKENS)
    shutil.rmtree(tmp_path)
