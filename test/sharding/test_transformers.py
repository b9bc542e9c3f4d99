"""Shards of transformers' models, against the whole models."""

import threading

import pytest
import torch
from handmade import assert_near, assert_same_gradients, on_each, shards_of

import dist_c10d as dist
from support import processes
from support.errors import raises

zoo = pytest.importorskip("zoo", reason="the models come from transformers")

TOKENS = torch.tensor([[0, 36, 5, 18, 19, 5], [12, 13, 24, 25, 9, 100]])
# Each has something that the others lack, and the layers that must end a run of split features.
SAMPLE = {
    "qwen3": {"o_proj", "down_proj"},
    "gpt2": {"c_proj"},
    "bloom": {"dense", "dense_4h_to_h"},
    "gemma4_text": {"o_proj", "down_proj"},
    "codegen": {"fc_out"},
    "deepseek_v3": {"o_proj", "down_proj", "experts"},
    "gpt_oss": {"o_proj", "experts"},
    "mamba2": set(),
    "bert": {"dense"},
    "t5": {"o", "wo"},
    "llava": {"o_proj", "down_proj", "out_proj", "fc2"},
}


@pytest.mark.parametrize("kind", SAMPLE)
def test_outputs_gradients_and_generated_tokens_are_the_whole_models(kind):
    model = zoo.tiny(kind)
    plan = zoo.check(model, 3, zoo.behaviour(model))
    ends = {name for name, style in plan.items() if style in ("rowwise", "moe_tp_experts")}
    assert SAMPLE[kind] <= {name.rpartition(".")[2] for name in ends}
    assert max(plan.rank_bytes) < 0.55 * plan.whole_bytes


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_gradient_checkpointing_does_not_change_the_plan(is_reentrant):
    model = zoo.tiny("llama")
    plan = dist.plan(model, 2)
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    assert dist.plan(model, 2).items() >= {k: v for k, v in plan.items() if "layers" in k}.items()


def test_a_mixture_of_full_width_is_halved_on_the_meta_device():
    model = zoo.default("mixtral", num_hidden_layers=2)
    shard = dist.shard(model, 1, 2)
    assert shard.num_parameters() < 0.501 * model.num_parameters()


def test_a_declared_plan_that_is_wrong_is_refused_if_it_is_insisted_on():
    model = zoo.tiny("gemma3n_text")
    plan = model.tp_plan
    with raises("InvalidArgument", '"model.layers.0.mlp.down_proj"', "colwise_gather_output"):
        dist.shard(model, 0, 2, plan=plan)


@pytest.mark.parametrize("kind", ["phi3", "qwen3"])
def test_a_declared_plan_can_be_amended(kind):
    model = zoo.tiny(kind)
    plan = dist.plan(model, 2, {**model.tp_plan, "lm_head": "replicate"})
    assert "lm_head" not in plan
    assert {k: v for k, v in dist.plan(model, 2).items() if "layers" in k} == {
        k: v for k, v in plan.items() if "layers" in k
    }


@pytest.mark.parametrize(
    ("size", "queries", "keys"), [(2, [6, 3], [2, 1]), (4, [2, 1, 3, 3], [1] * 4)]
)
def test_attention_is_split_by_key_value_heads(size, queries, keys):
    model = zoo.tiny("llama", num_attention_heads=9, num_key_value_heads=3, hidden_size=72)
    blocks = [shard.model.layers[1].self_attn for shard in shards_of(model, size)]
    assert [len(block.q_proj.weight) // 8 for block in blocks] == queries
    assert [len(block.v_proj.weight) // 8 for block in blocks] == keys


def test_sampling_gives_one_sequence_which_is_the_whole_models_for_the_same_seed():
    def sample(model):
        return model.generate(TOKENS, do_sample=True, max_new_tokens=8).tolist()

    model = zoo.tiny("llama")
    shards = shards_of(model, 2)
    torch.manual_seed(3)
    expected = [sample(model), sample(model)]
    torch.manual_seed(3)
    assert [on_each(shards, sample) for _ in expected] == [[each] * 2 for each in expected]
    assert expected[0] != expected[1]


def sample_with_a_seed_of_its_own(rank):
    shard = dist.shard(zoo.tiny("llama"), rank, 2, "world")
    torch.manual_seed(3 + rank)
    return shard.generate(TOKENS, do_sample=True, max_new_tokens=8).tolist()


@pytest.mark.on_request
def test_processes_sample_as_rank_0_does():
    model = zoo.tiny("llama")
    torch.manual_seed(3)
    expected = model.generate(TOKENS, do_sample=True, max_new_tokens=8).tolist()
    assert processes.run(sample_with_a_seed_of_its_own, 2) == [expected] * 2


def test_a_static_cache_is_filled_in_chunks():
    def generate(model):
        options = {"cache_implementation": "static", "prefill_chunk_size": 2}
        return model.generate(TOKENS, max_new_tokens=4, **options).tolist()

    model = zoo.tiny("llama")
    assert on_each(shards_of(model, 3), generate) == [generate(model)] * 3


def test_attention_that_gathers_gives_the_weights_of_all_heads():
    model = zoo.tiny("llama", attn_implementation="eager")
    plan = {**model.tp_plan, "model.layers.*.self_attn.[qkv]_proj": "colwise_gather_output"}
    plan["model.layers.*.self_attn.o_proj"] = "rowwise_split_input"
    weights = on_each(
        shards_of(model, 2, plan), lambda shard: shard(TOKENS, output_attentions=True).attentions
    )
    torch.testing.assert_close(weights, [model(TOKENS, output_attentions=True).attentions] * 2)


def test_what_a_shard_cannot_do_is_refused():
    shard = dist.shard(zoo.tiny("llama"), 0, 2)
    for module in (shard, shard.model):
        with raises("InvalidArgument", "output_attentions would give only this rank's heads"):
            module(TOKENS, output_attentions=True)
        with raises("InvalidArgument", "resize_token_embeddings cannot be done to a shard"):
            module.resize_token_embeddings(200)


@pytest.mark.parametrize("kind", ["gpt2", "mixtral"])
def test_save_pretrained_writes_the_whole_model(kind, tmp_path):
    model = zoo.tiny(kind)
    shards = shards_of(model, 3)
    on_each(shards, lambda shard: shard.save_pretrained(tmp_path / "shards"))
    model.save_pretrained(tmp_path / "whole")
    for file in (tmp_path / "whole").iterdir():
        assert (tmp_path / "shards" / file.name).read_bytes() == file.read_bytes()
    with pytest.raises(Exception, match="Not a directory"):
        on_each(shards, lambda shard: shard.save_pretrained(file / "folder"))


def test_state_dicts_of_release_0_2_0_load():
    """They have no label, whole embeddings, and the names of parametrized norms."""
    model = zoo.tiny("qwen3")
    shards = [dist.shard(zoo.tiny("qwen3", seed=rank + 1), rank, 2, "world") for rank in range(2)]
    for rank, shard in enumerate(shards):
        state = {}
        for name, value in model.state_dict().items():
            if "o_proj" in name or "down_proj" in name:
                value = value.tensor_split(2, 1)[rank]
            elif "_proj" in name or "lm_head" in name:
                value = value.tensor_split(2)[rank]
            is_summed = "q_norm" in name or "k_norm" in name
            state[
                name.replace("weight", "parametrizations.weight.original") if is_summed else name
            ] = value
        shard.load_state_dict(state)
    for logits in on_each(shards, lambda shard: shard(TOKENS).logits):
        assert_near(logits, model(TOKENS).logits)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_lora_is_split_with_its_model_and_cannot_come_later(kind, tmp_path):
    def run(model):
        output = model(TOKENS, labels=TOKENS)
        output.loss.backward()
        return output.logits

    peft = pytest.importorskip("peft", reason="it makes the adapters")
    config = peft.LoraConfig(
        r=4,
        init_lora_weights=False,
        target_modules="all-linear",
        lora_dropout=0.5,
        task_type="CAUSAL_LM",
        fan_in_fan_out=kind == "gpt2",
    )
    with pytest.warns(UserWarning), raises("InvalidArgument", "adding an adapter cannot be done"):
        peft.get_peft_model(dist.shard(zoo.tiny(kind), 0, 2), config)
    model = peft.get_peft_model(zoo.tiny(kind), config).eval()
    plan = dist.plan(model, 3)
    assert {plan[name] for name in plan if name.endswith("base_layer")} == {"colwise", "rowwise"}
    shards, expected = shards_of(model, 3, plan), run(model)
    for logits in on_each(shards, run):
        assert_near(logits, expected)
    assert_same_gradients(shards, model)

    on_each(shards, lambda shard: shard.save_pretrained(tmp_path))
    assert_near(peft.PeftModel.from_pretrained(zoo.tiny(kind), tmp_path)(TOKENS).logits, expected)

    first, *others = on_each(shards, lambda shard: run(shard.train()))
    assert not torch.allclose(first, expected) and all(torch.equal(first, each) for each in others)
    for parts in zip(*(shard.parameters() for shard in shards), strict=True):
        if parts[0].grad is not None and all(torch.equal(parts[0], each) for each in parts):
            assert all(torch.equal(parts[0].grad, each.grad) for each in parts)


class Logits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens):
        return self.model(tokens, use_cache=False).logits


@pytest.mark.deadline(900)
@pytest.mark.parametrize("form", ["export", pytest.param("package", marks=pytest.mark.on_request)])
def test_a_shard_of_a_mixture_is_saved(form, tmp_path):
    model = zoo.tiny("mixtral", num_hidden_layers=1)
    for rank, shard in enumerate(shards_of(model, 2)):
        if form == "export":
            torch.export.save(
                torch.export.export(Logits(shard), (TOKENS.flip(1),)), tmp_path / f"{rank}.pt2"
            )
        else:
            dist.package(Logits(shard), (TOKENS.flip(1),), tmp_path / f"{rank}.pt2")
    one_at_a_time = threading.Lock()  # torch.export.load is not for threads.

    def run(rank):
        with one_at_a_time:
            shard = dist.load(tmp_path / f"{rank}.pt2")
        with pytest.raises((IndexError, RuntimeError), match=r"out of (range|bounds)"):
            shard(TOKENS.roll(rank))
        return shard(TOKENS)

    for logits in dist.run_local(run, 2):
        assert_near(logits, model(TOKENS).logits)
