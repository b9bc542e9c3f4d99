"""Shards from checkpoints, against what transformers loads from them."""

import json
import math
import resource

import pytest
import torch
from handmade import MLP_PLAN, assert_near, mlp, on_each, shards_of
from torch import nn

import dist_c10d as dist
from support import processes
from support.errors import raises

safetensors = pytest.importorskip("safetensors.torch", reason="checkpoints are in its format")
TOKENS = torch.tensor([[0, 36, 5, 18, 19, 5], [12, 13, 24, 25, 9, 100]])


@pytest.fixture
def zoo():
    """Processes that import this module do not need transformers."""
    return pytest.importorskip("zoo", reason="the models come from transformers")


def assert_loads_as(folder, model, size=2):
    shards = shards_of(folder, size)
    torch.testing.assert_close(dist.merge(shards), dict(model.state_dict()), rtol=0, atol=0)
    for output in on_each(shards, lambda shard: shard(TOKENS)[0]):
        assert_near(output, model(TOKENS)[0])
    return shards


def rewrite(folder, change):
    file = folder / "model.safetensors"
    safetensors.save_file(change(safetensors.load(file.read_bytes())), file)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", ["gemma2", "gpt_neox", "mixtral"])
def test_a_folder_loads_in_one_call_by_its_index_and_its_own_names(zoo, kind, tmp_path):
    model = zoo.tiny(kind)
    model.save_pretrained(tmp_path, max_shard_size="20KB")
    stored = json.loads((tmp_path / "model.safetensors.index.json").read_text())["weight_map"]
    assert (stored.keys() <= model.state_dict().keys()) == (kind == "gemma2")
    zeros = {name: torch.zeros(1) for name in stored}
    safetensors.save_file(zeros, tmp_path / "model.fp16.safetensors")
    (tmp_path / "._model.safetensors").write_bytes(b"\0\5\26\7")
    assert_loads_as(tmp_path, model, 3)


def test_weights_fill_a_meta_model_in_its_dtype_and_make_the_same_set(zoo, tmp_path, monkeypatch):
    model = zoo.tiny("qwen3").bfloat16()
    model.save_pretrained(tmp_path / "saved")
    model = type(model).from_pretrained(tmp_path / "saved", dtype="float32")
    with torch.device("meta"):
        empty = zoo.build(model.config)
    monkeypatch.setenv("HOME", str(tmp_path))
    shards = [dist.shard(empty, 0, 2, "world", weights="~/saved"), dist.shard(model, 1, 2, "world")]
    for logits in on_each(shards, lambda shard: shard(TOKENS).logits):
        assert_near(logits, model(TOKENS).logits)
    assert all(parameter.is_meta for parameter in empty.parameters())


def test_a_base_models_names_fit_and_what_is_left_over_is_told(zoo, tmp_path):
    model = zoo.tiny("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    rewrite(
        tmp_path,
        lambda state: (
            {k.removeprefix("model."): v for k, v in state.items()} | {"extra": torch.ones(1)}
        ),
    )
    with pytest.warns(UserWarning, match="no use for 1 tensors .*: extra"):
        assert_loads_as(tmp_path, model)


@pytest.mark.parametrize("offset", [0, 1])
def test_a_stored_head_is_tied_only_if_it_is_the_same(zoo, tmp_path, offset):
    model = zoo.tiny("llama", tie_word_embeddings=True)
    model.save_pretrained(tmp_path)
    rewrite(
        tmp_path, lambda state: state | {"lm_head.weight": model.lm_head.weight.detach() + offset}
    )
    shard, _ = assert_loads_as(tmp_path, type(model).from_pretrained(tmp_path))
    assert (shard.lm_head.weight is shard.model.embed_tokens.weight) == (offset == 0)


def test_generation_stops_at_either_end_token_of_the_folder(zoo, tmp_path):
    def generate(model):
        return model.generate(TOKENS[:1], max_new_tokens=6)[0, 6:].tolist()

    model = zoo.tiny("llama")
    first, *_ = generate(model)
    model.generation_config.eos_token_id = [2, first]
    model.save_pretrained(tmp_path)
    assert on_each(shards_of(tmp_path, 2), generate) == [[first]] * 2


QUANTISED = {
    "float8 in blocks": (torch.float8_e4m3fn, "_scale_inv", (32, 32)),
    "int8 by row": (torch.int8, "_scale", (1, 999)),
    "float8 by tensor": (torch.float8_e4m3fn, "_scale", (999, 999)),
}


@pytest.mark.parametrize("form", QUANTISED)
def test_quantised_weights_are_read_with_their_scales(zoo, tmp_path, form):
    dtype, suffix, (height, width) = QUANTISED[form]

    def quantised(state, keeps_scales):
        for name in [name for name in state if "layers" in name and state[name].dim() == 2]:
            rows, columns = state[name].shape
            grid = math.ceil(rows / height), math.ceil(columns / width)
            scales = (torch.arange(math.prod(grid)).view(grid) % 5 + 4) / 512
            each = scales[torch.arange(rows) // height][:, torch.arange(columns) // width]
            state[name] = (state[name] / each).clamp(-127, 127).to(dtype)
            if keeps_scales:
                state[name + suffix] = scales.squeeze() if height > 99 else scales
            else:
                state[name] = state[name].float() * each
        return state

    model = zoo.tiny("mixtral")
    model.save_pretrained(tmp_path / "plain")
    rewrite(tmp_path / "plain", lambda state: quantised(state, False))
    if "blocks" in form:
        model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [32, 32]}
    model.save_pretrained(tmp_path / "small")
    rewrite(tmp_path / "small", lambda state: quantised(state, True))
    shard, _ = assert_loads_as(tmp_path / "small", type(model).from_pretrained(tmp_path / "plain"))
    assert not hasattr(shard.config, "quantization_config")


def memory_taken_by_a_shard(_rank, path, shape):
    model = nn.Sequential(nn.Embedding.from_pretrained(torch.empty(shape, device="meta")))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    shard = dist.shard(model, 10, 16, weights=path)
    assert shard[0].weight.eq(0).all()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) << 10


@pytest.mark.measures_memory
def test_only_this_ranks_part_of_a_file_is_held(tmp_path):
    shape, path = [1 << 16, 1 << 12], tmp_path / "sparse.safetensors"
    size = 4 * math.prod(shape)
    header = json.dumps({"0.weight": {"dtype": "F32", "shape": shape, "data_offsets": [0, size]}})
    with path.open("wb") as file:
        file.write((1016).to_bytes(8, "little") + header.ljust(1016).encode())
        file.truncate(1024 + size)
    with processes.Job(1) as job:
        assert job.start(0, memory_taken_by_a_shard, path, shape).result() < size / 4
    path.unlink()


def test_unsuitable_weights_are_named(tmp_path):
    def refused(model, weights, message):
        with raises("InvalidArgument", message):
            dist.shard(model.to("meta"), 0, 2, plan=MLP_PLAN, weights=weights)

    state, file = mlp().state_dict(), tmp_path / "a.safetensors"
    refused(mlp(), tmp_path, "holds no .safetensors file")
    refused(mlp(), file, "a.safetensors cannot be read")
    integers = torch.ones(7, 3, dtype=torch.int8)
    for change, message in [
        ({"0.weight": torch.ones(6, 3)}, '"0.weight": it is [7, 3], but [6, 3] in'),
        ({"0.weight": integers}, '"0.weight": it is stored as torch.int8, and has no scale'),
        ({"0.weight": integers, "0.weight_scale": torch.ones(2, 1)}, "the size of its blocks"),
        ({"0.weight": integers, "0.SCB": torch.ones(7)}, 'is quantised ("0.SCB")'),
        ({"0.weight": integers.to(torch.float8_e5m2), "0.scale": torch.ones(1)}, "no scale named"),
        ({"0.qweight": integers}, 'is quantised ("0.qweight")'),
    ]:
        safetensors.save_file(state | change, file)
        refused(mlp(), file, message)
    safetensors.save_file(state, file)
    refused(mlp().append(nn.Linear(3, 3)), file, f'"3.weight": {file} does not hold it')
    with_buffer = mlp()
    with_buffer.register_buffer("mask", torch.ones(2), persistent=False)
    refused(with_buffer, file, '"mask": it is a buffer that checkpoints leave out')
    safetensors.save_file(state, tmp_path / "b.safetensors")
    refused(mlp(), tmp_path, 'b.safetensors is not the only file in its folder with "0.bias"')
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "awq"}}')
    refused(mlp(), file, 'is quantised ("awq")')
    file.write_bytes(file.read_bytes()[:-4])
    refused(mlp(), file, "a.safetensors cannot be read")


@pytest.mark.on_request
@pytest.mark.deadline(900)
@pytest.mark.parametrize(
    "name",
    [
        "openai-community/gpt2",
        "google-bert/bert-base-uncased",
        "google-t5/t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_a_real_model_is_sharded_by_its_name(zoo, name):
    try:
        config = zoo.transformers.AutoConfig.from_pretrained(name)
        model = getattr(zoo.transformers, config.architectures[0]).from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} could not be fetched: {error}")
    shards = [dist.shard(name, 0, 2, "world"), dist.shard(model, 1, 2, "world", weights=name)]
    assert shards[0].dtype == model.dtype
    assert shards[0].num_parameters() < 0.6 * model.num_parameters()
    expected = zoo.behaviour(model.float())
    for result in on_each(shards, lambda shard: zoo.behaviour(shard.float())):
        for key, value in expected.items():
            assert_near(result[key].double(), value.double(), key, 1e-4)
