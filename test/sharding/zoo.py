"""Tiny random models of transformers' types, and a check of their shards against them."""

import contextlib
import inspect
import warnings

import torch
import transformers
from handmade import assert_near, assert_same_gradients, on_each, randomised, shards_of
from transformers.models.auto import modeling_auto

import dist_c10d as dist

words = str.split

DENSE = words("""
    llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 gpt_neox gptj olmo olmo2 granite
    starcoder2 cohere cohere2 glm glm4 smollm3 gemma4_text gpt2 gpt_bigcode opt bloom falcon mpt
    stablelm
""")
MIXTURES = words("""
    mixtral qwen2_moe qwen3_moe deepseek_v2 deepseek_v3 gpt_oss olmoe glm4_moe llama4_text
    granitemoe
""")
HYBRIDS = words("""
    lfm2 mamba mamba2 jamba falcon_h1 qwen3_next qwen3_5_text nemotron_h
""")
ENCODERS = words("""
    bert roberta xlm-roberta modernbert distilbert deberta-v2 esm vit dinov2 clip siglip
""")
SEQUENCE_TO_SEQUENCE = ["t5", "bart", "whisper"]
VISION_AND_LANGUAGE = ["llava", "qwen2_5_vl", "gemma3"]
POPULAR = DENSE + MIXTURES + HYBRIDS + ENCODERS + SEQUENCE_TO_SEQUENCE + VISION_AND_LANGUAGE
OTHERS = [kind for kind in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if kind not in POPULAR]

# Each holds for the configs that have such a setting.
SIZES = {
    48: "hidden_size d_model n_embd dim embed_dim embedding_size word_embed_proj_dim "
    "out_hidden_size projection_dim pooler_hidden_size projection_size emb_dim",
    56: "intermediate_size ffn_dim d_ff n_inner hidden_dim encoder_ffn_dim decoder_ffn_dim dff "
    "ffn_hidden_size intermediate_size_mlp dense_intermediate_size",
    40: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size "
    "moe_shared_expert_intermediate_size expert_ffn_hidden_size",
    6: "num_attention_heads n_head n_heads num_heads encoder_attention_heads "
    "decoder_attention_heads linear_num_value_heads linear_num_heads",
    2: "num_key_value_heads num_experts_per_tok linear_num_key_heads num_global_key_value_heads "
    "moe_topk moe_k top_k_experts",
    8: "head_dim d_kv qk_nope_head_dim v_head_dim linear_key_head_dim linear_value_head_dim "
    "global_head_dim hidden_size_per_layer_input state_size mamba_d_state ssm_state_size "
    "chunk_size mamba_chunk_size patch_size num_mel_bins mamba_head_dim mamba_d_head laurel_rank "
    "linear_head_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts qk_rope_head_dim rotary_dim "
    "sliding_window",
    12: "kv_lora_rank q_lora_rank mamba_n_heads mamba_num_heads max_source_positions",
    1: "n_group topk_group n_groups mamba_n_groups",
    96: "mamba_d_ssm",
    16: "image_size",
    101: "vocab_size vocab_size_per_layer_input",
    64: "max_position_embeddings n_positions max_target_positions",
}
DEPTHS = "num_hidden_layers n_layer n_layers num_layers encoder_layers decoder_layers depth"
DEPTHS += " num_decoder_layers"
SPECIAL = {
    "mamba2": {"num_heads": 12},
    "esm": {"vocab_size": 101, "pad_token_id": 1, "mask_token_id": 3},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {
        "layer_types": ["conv", "full_attention"],
        "num_hidden_layers": 2,
        "block_multiple_of": 8,
    },
    "t5": {"decoder_start_token_id": 0},
    "gemma3": {"mm_tokens_per_image": 4},
    "qwen2_5_vl_text": {"rope_parameters": {"rope_type": "default", "mrope_section": [2, 1, 1]}},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "electra": {"embedding_size": 24},
    "flint": {"mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 48},
    "codegen": {"n_head": 12},
    "deepseek_v2": {"num_experts_per_tok": 2},
}


def _tiny_settings(config):
    settings = {
        key: value
        for key, value in config.to_dict().items()
        if key in inspect.signature(type(config)).parameters
    }
    tiny = {key: size for size, keys in SIZES.items() for key in keys.split() if key in settings}
    tiny = {key: size for key, size in tiny.items() if settings[key] is not None or "head" in key}
    heads, key_heads = (settings.get(f"num_{each}_heads") for each in ("attention", "key_value"))
    if "kv_lora_rank" in settings:
        tiny.pop("head_dim", None)
        tiny |= {"num_key_value_heads": 6} if key_heads else {}
    elif key_heads is not None and key_heads == heads and config.model_type not in POPULAR:
        tiny["num_key_value_heads"] = 6

    # One layer of each kind, where lists tell the kinds, and otherwise enough to pass the first.
    depth = getattr(config, "num_hidden_layers", None)
    lists = {k: v for k, v in settings.items() if isinstance(v, list) and len(v) == depth}
    kinds = list(zip(*lists.values(), strict=True))
    kept = [i for i, kind in enumerate(kinds) if repr(kind) not in map(repr, kinds[:i])][:6]
    kept = kept * 2 if len(kept) == 1 or "num_kv_shared_layers" in settings else kept
    tiny |= {key: [values[i] for i in kept] for key, values in lists.items()}
    tiny |= {k: [tiny[k]] * len(kept) for k in lists if not isinstance(tiny[k], list)}
    for key in lists:
        for size, keys in SIZES.items():
            if key in keys.split():
                tiny[key] = [size] * len(kept)
    tiny |= {key: len(kept) or 2 for key in DEPTHS.split() if key in settings}
    tiny |= {key: 1 for key in ("first_k_dense_replace",) if settings.get(key)}
    for key, value in settings.items():
        if key.endswith(("token_id", "token_index")) and value is not None:
            tiny[key] = (
                1 if "pad" in key else 100 if "image" in key else 99 if "video" in key else 2
            )
    for key in ("head_dim", "qk_head_dim", "per_layer_config"):
        if key not in tiny:
            settings.pop(key, None)
    for key in config.sub_configs:
        if isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            tiny[key] = _tiny_settings(part) | (
                {"model_type": part.model_type} if part.model_type else {}
            )
    return settings | tiny | SPECIAL.get(config.model_type, {})


def build(config):
    kind = config.model_type
    auto = transformers.AutoModelForCausalLM
    if kind in ENCODERS:
        auto = transformers.AutoModel
    elif kind in VISION_AND_LANGUAGE:
        auto = transformers.AutoModelForImageTextToText
    elif kind in SEQUENCE_TO_SEQUENCE:
        is_speech = kind == "whisper"
        auto = (
            transformers.AutoModelForSpeechSeq2Seq
            if is_speech
            else transformers.AutoModelForSeq2SeqLM
        )
    return auto.from_config(config, dtype=torch.float32).eval()


def default(kind, **changes):
    """At its full size, on the meta device."""
    required = {
        "esm": {"vocab_size": 33, "pad_token_id": 1},
        "deepseek_v2": {"num_experts_per_tok": 6},
    }
    with torch.device("meta"):
        return build(transformers.AutoConfig.for_model(kind, **required.get(kind, {}), **changes))


def tiny_config(kind, **changes):
    settings = _tiny_settings(transformers.AutoConfig.for_model(kind)) | changes
    return transformers.AutoConfig.for_model(kind, **settings)


def tiny(kind, seed=0, **changes):
    config = tiny_config(kind, **changes)
    with torch.device("meta"):
        assert build(config).num_parameters() < 30e6, "its config has sizes that are not known here"
    # In float32, the whole Gemma 3n's own gradients are off by 0.2%.
    return randomised(build(config).to(torch.float64 if "3n" in kind else torch.float32), seed)


def inputs_for(model):
    """A batch that is padded on the left, of another shape than the proof's."""
    generator = torch.Generator().manual_seed(1)
    accepted = inspect.signature(model.forward).parameters
    tokens = torch.randint(4, 98, (3, 7), generator=generator)
    mask = torch.ones_like(tokens)
    mask[1, :2] = 0
    inputs = {"input_ids": tokens, "attention_mask": mask}
    if model.main_input_name == "pixel_values":
        inputs = {}
    if model.main_input_name == "input_features":
        inputs = {"input_features": torch.randn(3, 8, 24, generator=generator)}
    kind = model.config.model_type
    if kind in ("vit", "dinov2", "clip", "siglip", "llava", "gemma3"):
        inputs["pixel_values"] = torch.randn(3, 3, 16, 16, generator=generator)
    if kind in VISION_AND_LANGUAGE:
        tokens[:, 2:6] = 100
    if kind == "qwen2_5_vl":
        inputs["pixel_values"] = torch.randn(3 * 16, 3 * 2 * 8 * 8, generator=generator)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * 3)
        inputs["mm_token_type_ids"] = (tokens == 100).int()
    if "decoder_input_ids" in accepted:
        inputs["decoder_input_ids"] = tokens[:, :4]
    return inputs


def behaviour(model, generates=True):
    """Its output, the gradients of a loss, and the scores from which it picks four tokens."""
    inputs = inputs_for(model)
    output = model(**inputs)[0]
    result = {"output": output.detach()}
    with contextlib.suppress(RuntimeError if model.config.model_type in OTHERS else ()):
        output.sin().sum().backward()
    if generates and model.can_generate():
        options = {"max_new_tokens": 4, "do_sample": False, "num_beams": 1, "output_logits": True}
        generated = model.generate(**inputs, **options, return_dict_in_generate=True)
        result |= {"tokens": generated["sequences"], "scores": torch.stack(generated["logits"])}
    return result


def check(model, size, expected):
    """Compares the shards with the model, which has given `expected`. Returns their plan."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plan = dist.plan(model, size)
        shards = shards_of(model, size, plan)
    for result in on_each(shards, lambda shard: behaviour(shard, "tokens" in expected)):
        for key, value in expected.items():
            assert_near(result[key].double(), value.double(), key)
    assert_same_gradients(shards, model, tolerance=1e-3)
    merged = dist.merge(shards)
    assert merged.keys() == model.state_dict().keys()
    assert all(torch.equal(merged[name], value) for name, value in model.state_dict().items())
    return plan
