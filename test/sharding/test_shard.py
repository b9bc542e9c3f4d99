"""dist.shard, against the unsharded model."""

import json
import math
import resource
import subprocess
import sys

import pytest
import torch
from torch import nn

import dist_c10d as dist
from support import processes
from support.errors import raises

transformers = pytest.importorskip("transformers", reason="the models come from transformers")
save_file = pytest.importorskip("safetensors.torch").save_file

TOKENS = torch.tensor([[0, 36, 5, 18, 19, 5], [12, 13, 24, 25, 9, 27]])
# With 2, 3 and 4 ranks, these meet every way of dealing out heads.
MODELS = {
    "llama": ("llama", 9, 3, {"tie_word_embeddings": True}),
    "llama with biases": ("llama", 5, 5, {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", 6, 2, {}),
    "mistral": ("mistral", 8, 4, {"sliding_window": 4}),
    "qwen3": ("qwen3", 4, 1, {}),
    "gemma2": ("gemma2", 4, 2, {}),
    "phi3": ("phi3", 4, 2, {}),
}
MLP_PLAN = {"0": "colwise", "2": "rowwise"}


def config_of(name):
    kind, heads, key_heads, options = MODELS[name]
    return transformers.AutoConfig.for_model(
        kind,
        vocab_size=37,
        hidden_size=4 * heads,
        head_dim=4,
        intermediate_size=23,
        num_hidden_layers=2,
        num_attention_heads=heads,
        num_key_value_heads=key_heads,
        pad_token_id=19,
        bos_token_id=1,
        eos_token_id=None,
        **options,
    )


def randomised(model):
    """Biases start as zeros and norms as ones, which would hide mistakes."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.5)
    return model


def tiny(name):
    return randomised(transformers.AutoModelForCausalLM.from_config(config_of(name)))


def mlp():
    return randomised(nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 3)))


def on_shards(model, size, fn, **options):
    shards = [dist.shard(model, rank, size, "world", **options) for rank in range(size)]
    return shards, dist.run_local(lambda rank: fn(shards[rank]), size)


def logits_and_backward(model):
    output = model(TOKENS, labels=TOKENS)
    output.loss.backward()
    return output.logits


def assert_gradients_match(shards, model):
    """The weights are random, so a weight's value tells where in the whole parameter it lies."""
    for name, whole in model.named_parameters():
        values, order = whole.detach().flatten().sort()
        assert len(values.unique()) == len(values)
        covered = torch.zeros(len(values), dtype=torch.bool)
        for shard in shards:
            parts = {
                name.replace("parametrizations.", "").removesuffix(".original"): part
                for name, part in shard.named_parameters()
            }
            places = order[torch.searchsorted(values, parts[name].detach())]
            expected = whole.grad.flatten()[places]
            torch.testing.assert_close(parts[name].grad, expected, atol=1e-5, rtol=1e-4)
            covered[places] = True
        assert covered.all(), name


@pytest.mark.parametrize("size", [2, 3, 4])
@pytest.mark.parametrize("name", MODELS)
def test_logits_and_gradients_are_those_of_the_unsharded_model(name, size):
    model = randomised(tiny(name).double())
    shards, logits = on_shards(model, size, logits_and_backward)
    expected = logits_and_backward(model)
    torch.testing.assert_close(logits, [expected] * size, atol=1e-5, rtol=1e-4)
    assert_gradients_match(shards, model)
    assert shards[-1].num_parameters() < 0.75 * model.num_parameters()


@pytest.mark.parametrize(
    ("size", "queries", "keys"), [(2, [6, 3], [2, 1]), (4, [2, 1, 3, 3], [1] * 4)]
)
def test_attention_is_split_by_key_value_heads(size, queries, keys):
    model = tiny("llama")
    shards = [dist.shard(model, rank, size) for rank in range(size)]
    blocks = [shard.model.layers[1].self_attn for shard in shards]
    assert [len(block.q_proj.weight) // 4 for block in blocks] == queries
    assert [len(block.v_proj.weight) // 4 for block in blocks] == keys
    assert all(shard.lm_head.weight is shard.model.embed_tokens.weight for shard in shards)


@pytest.mark.parametrize("size", [2, 4])
def test_a_shard_generates(size):
    def generate(model):
        return model.generate(TOKENS[:1, :3], max_new_tokens=8, do_sample=False).tolist()

    model = tiny("llama").eval()
    assert on_shards(model, size, generate)[1] == [generate(model)] * size


def test_the_given_model_is_unchanged_and_shares_nothing():
    model = tiny("qwen3").eval()
    model.lm_head.requires_grad_(False)
    description, logits = repr(model), model(TOKENS).logits
    shard = dist.shard(model, 1, 2)
    assert not shard.lm_head.weight.requires_grad
    assert not shard.lm_head.training
    for tensor in [*shard.parameters(), *shard.buffers()]:
        tensor.detach().zero_()
    assert repr(model) == description
    assert torch.equal(model(TOKENS).logits, logits)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads, self.num_key_value_heads, self.head_dim = 4, 2, 3
        self.norm = nn.LayerNorm(5)
        self.q, self.k, self.v = nn.Linear(5, 12), nn.Linear(5, 6), nn.Linear(5, 6)
        self.out = nn.Linear(12, 5)

    def forward(self, x):
        x = self.norm(x)
        q = self.q(x).view(len(x), self.num_heads, -1).transpose(0, 1)
        k = self.k(x).view(len(x), self.num_key_value_heads, -1).transpose(0, 1)
        v = self.v(x).view(len(x), self.num_key_value_heads, -1).transpose(0, 1)
        heads = nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)
        return self.out(heads.transpose(0, 1).flatten(1))


ATTENTION_PLAN = {"0.[qkv]": "colwise", "0.out": "rowwise", "0.norm": "replicate"}


@pytest.mark.parametrize("size", [2, 3])
def test_a_model_with_a_plan_of_its_own_scripts_and_trains(size):
    shared = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 5))
    model = randomised(nn.Sequential(Attention(), shared, shared).double())
    plan = {**ATTENTION_PLAN, "*.0": "colwise", "*.2": "rowwise"}
    x = torch.randn(6, 5, dtype=torch.float64)

    def run(model):
        output = model(x)
        output.sin().sum().backward()
        return output

    shards = [dist.shard(model, rank, size, "world", plan) for rank in range(size)]
    scripts = [dist.jit.script(shard) for shard in shards]
    outputs = dist.run_local(lambda rank: run(scripts[rank]), size)
    torch.testing.assert_close(outputs, [run(model)] * size)
    assert_gradients_match(shards, model)


def test_one_rank_of_a_live_group_can_make_every_shard():
    def widths(_rank):
        return [len(dist.shard(mlp(), r, 2, "world", MLP_PLAN)[0].weight) for r in range(2)]

    assert dist.run_local(widths, 1) == [[3, 2]]


def hooked():
    model = mlp()
    model[0].register_forward_hook(lambda _layer, _inputs, output: 2 * output)
    return model


def attention():
    return nn.Sequential(Attention())


@pytest.mark.parametrize(
    ("make", "size", "plan", "message"),
    [
        (mlp, 0, MLP_PLAN, "there is no rank 0 of 0"),
        (mlp, 2, None, "Sequential declares no tensor-parallel plan"),
        (mlp, 2, {"up": "colwise"}, '"up" matches no layer'),
        (mlp, 2, {"0": "columns"}, '"0": its style "columns" is none of colwise, rowwise'),
        (mlp, 2, {"1": "colwise"}, '"1": "colwise" is for a plain Linear, not a Tanh'),
        (mlp, 2, {"0.bias": "colwise"}, '"0.bias": "colwise" is for layers'),
        (mlp, 6, MLP_PLAN, '"0": 5 features cannot be split'),
        (lambda: mlp().insert(3, nn.PReLU()), 2, MLP_PLAN, '"3": it is inside a split block'),
        (hooked, 2, MLP_PLAN, '"0": it has hooks'),
        (attention, 5, ATTENTION_PLAN, '"0": its heads allow at most 4 ranks, not 5'),
        (attention, 2, {"0.[qkv]": "colwise", "0.out": "rowwise"}, '"0.norm": it is inside'),
        (attention, 2, {**ATTENTION_PLAN, "0.out": "colwise"}, '"0.out": its 5 features do not'),
        (lambda: tiny("llama"), 10, None, '"model.layers.0.self_attn": its heads allow at most 9'),
        (
            lambda: tiny("llama"),
            2,
            {"lm_head": "colwise_gather_output"},
            '"lm_head.weight": it is tied to "model.embed_tokens.weight"',
        ),
        (
            lambda: nn.Sequential(nn.Embedding(4, 2, max_norm=1)),
            2,
            {"0": "embedding_rowwise"},
            '"0": an embedding with max_norm',
        ),
    ],
)
def test_what_cannot_be_split_is_named(make, size, plan, message):
    with raises("InvalidArgument", message):
        dist.shard(make(), 0, size, plan=plan)


@pytest.mark.parametrize("name", ["llama", "qwen3", "gemma2"])
def test_a_meta_model_is_filled_from_a_folder_of_safetensors(name, tmp_path):
    model = tiny(name).bfloat16()
    model.save_pretrained(tmp_path, max_shard_size="2KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32")
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config_of(name))

    shards, logits = on_shards(empty, 3, lambda shard: shard(TOKENS).logits, weights=tmp_path)
    torch.testing.assert_close(logits, [model(TOKENS).logits] * 3, atol=1e-4, rtol=1e-4)
    assert shards[0].num_parameters() == dist.shard(model, 0, 3).num_parameters()
    assert all(parameter.is_meta for parameter in empty.parameters())


def memory_taken_by_a_shard(_rank, path, shape):
    model = nn.Sequential(nn.Embedding(*shape, device="meta"))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    shard = dist.shard(model, 100, 256, plan={"0": "embedding_rowwise"}, weights=path)
    assert shard[0].weight.eq(0).all()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10


def test_only_this_ranks_part_of_a_file_is_read(tmp_path):
    shape, path = [1 << 19, 1 << 10], tmp_path / "sparse.safetensors"
    size = 4 * math.prod(shape)
    header = json.dumps({"0.weight": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}})
    with path.open("wb") as file:
        file.write((1016).to_bytes(8, "little") + header.ljust(1016).encode())
        file.truncate(1024 + size)
    with processes.Job(1) as job:
        assert job.start(0, memory_taken_by_a_shard, path, shape).result() < size / 8
    path.unlink()


def test_unsuitable_weights_are_named(tmp_path):
    def refused(model, weights, message):
        with raises("InvalidArgument", message):
            dist.shard(model.to("meta"), 0, 2, plan=MLP_PLAN, weights=weights)

    state, file = mlp().state_dict(), tmp_path / "a.safetensors"
    refused(mlp(), tmp_path, "holds no .safetensors file")
    refused(mlp(), file, "a.safetensors cannot be read")
    save_file({**state, "0.weight": torch.ones(6, 3)}, file)
    refused(mlp(), file, '"0.weight": it is [5, 3], but [6, 3] in')
    save_file(state, file)
    refused(mlp().append(nn.Linear(3, 3)), file, f'"3.weight": {file} does not hold it')
    with_buffer = mlp()
    with_buffer.register_buffer("mask", torch.ones(2), persistent=False)
    refused(with_buffer, file, '"mask": it is a buffer that checkpoints leave out')
    save_file(state, tmp_path / "b.safetensors")
    refused(mlp(), tmp_path, 'b.safetensors is not the only file in its folder with "0.bias"')
    file.write_bytes(file.read_bytes()[:-4])
    refused(mlp(), file, "a.safetensors cannot be read")


def test_importing_the_package_imports_nothing_slow():
    slow = {"transformers", "safetensors", "torch._dynamo", "torch.distributed.tensor"}
    script = f"import sys, dist_c10d; print(sys.modules.keys() & {slow})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
