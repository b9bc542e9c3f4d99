"""The demo that serves packages. test_gpt2_demo.py has the manners of their common server."""

import pytest
import torch
from demos import DEMO, PROMPT, as_line, greedy, read_answer
from programs import ROOT, output_of, run

import dist_c10d as dist

transformers = pytest.importorskip("transformers", reason="the demo needs transformers")
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(ROOT / "examples/llama")
    from sharded_llama import CachedLlama, save_shards

MODEL = "HuggingFaceTB/SmolLM2-135M"
TINY_CONTEXT = 24


def launch(folder, ranks, tokens):
    return ["dist-c10d", "launch", "-n", ranks, "llama_server", folder, tokens]


def tiny(layers):
    """Random weights, with SmolLM2's heads. It never ends a text by itself."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=101,
        hidden_size=72,
        intermediate_size=51,
        num_hidden_layers=layers,
        num_attention_heads=9,
        num_key_value_heads=3,
        max_position_embeddings=TINY_CONTEXT,
        initializer_range=0.5,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    return transformers.LlamaForCausalLM(config).eval().requires_grad_(False)


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_the_cache_gives_the_logits_of_one_whole_pass(ranks):
    llama, tokens = tiny(layers=2), torch.arange(9) * 11
    shards = [CachedLlama(dist.shard(llama, rank, ranks, "world")) for rank in range(ranks)]
    steps = [(0, 1), (1, 5), (5, 6), (0, 9)]

    def decode(rank):
        cache = torch.full((TINY_CONTEXT, *shards[rank].cached_per_token), torch.nan)
        return [shards[rank](tokens[start:end], cache[:end]) for start, end in steps]

    expected = [llama(tokens[None]).logits[0, end - 1] for _, end in steps]
    logits = dist.run_local(decode, ranks)
    torch.testing.assert_close(logits, [expected] * ranks, atol=1e-3, rtol=1e-3)


@pytest.mark.deadline(900)
def test_packages_of_a_tiny_llama_are_served_from_cpp(tmp_path):
    llama, prompts = tiny(layers=1), [[5], [100, 0, 33, 50, 51], [1] * (TINY_CONTEXT - 2), [5]]
    save_shards(llama, 2, tmp_path)
    output = output_of(*launch(tmp_path, 2, 8), input="".join(map(as_line, prompts)))
    lines = iter(output.splitlines())
    for prompt in prompts:
        assert read_answer(lines) == greedy(llama, prompt, min(8, TINY_CONTEXT - len(prompt)))

    too_few = run(*launch(tmp_path, 1, 8), input="1\n")
    assert (too_few.returncode, too_few.stdout) == (1, "")
    assert "llama_server: [dist_c10d:WrongShard]" in too_few.stderr


@pytest.mark.on_request
@pytest.mark.deadline(3600)
@pytest.mark.parametrize("ranks", [2, 3])
def test_smollm2s_greedy_tokens_equal_those_of_transformers(ranks):
    try:
        llama = transformers.LlamaForCausalLM.from_pretrained(MODEL, dtype="float32")
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    except OSError as error:
        pytest.skip(f"{MODEL} could not be fetched: {error}")
    expected = tokenizer.decode(greedy(llama, tokenizer.encode(PROMPT), 32))
    output = output_of(*DEMO, "--package", "-n", ranks, PROMPT, deadline=3500)
    assert output.startswith(f"{PROMPT}{expected}\n[done: 32 tokens, ")
