"""Tiny transformers models, written as GGUF by the `gguf` package in the way that llama.cpp's converter does."""

import re

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

SIZES = {
    "vocab_size": 96,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_MOE = {"moe_intermediate_size": 64, "num_experts_per_tok": 2}
_DEEPSEEK = {
    **_MOE,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "kv_lora_rank": 96,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 8,
    "v_head_dim": 32,
}
MODELS = {
    "llama": ("llama", {"num_attention_heads": 4}),
    "mixtral": ("llama", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen2_moe": ("qwen2moe", {**_MOE, "num_experts": 4, "shared_expert_intermediate_size": 192}),
    "qwen3_moe": ("qwen3moe", {**_MOE, "num_experts": 4, "head_dim": 64}),
    "deepseek_v2": ("deepseek2", {**_DEEPSEEK, "q_lora_rank": None}),
    "deepseek_v3": ("deepseek2", {**_DEEPSEEK, "q_lora_rank": 32}),
}


def write(path, architecture, tensors, describe=lambda writer: None, **options):
    """`tensors` maps GGUF names to arrays, or to pairs of packed bytes and their type. Returns the first file."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    describe(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def original(model_type, folder, **changes):
    """Saves a model with random values in every tensor, and returns its config and those tensors."""
    import torch
    from safetensors.numpy import load_file
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **{**SIZES, **MODELS[model_type][1], **changes})
    model = AutoModelForCausalLM.from_config(config)
    for tensor in model.state_dict().values():
        tensor.normal_(std=0.1)
    model.save_pretrained(folder)
    return config, load_file(folder / "model.safetensors")


def convert(config, tensors, path, kind=Type.F32, split_kv_b=True, **options):
    architecture = MODELS[config.model_type][0]
    (number,) = (key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    converted = {}
    for name, array in _rearranged(config, tensors, architecture, split_kv_b):
        name = names.get_name(name.replace("correction_bias", "correction.bias"), (".weight", ".bias"))
        packs = array.ndim > 1 and "gate_inp" not in name
        converted[name] = (gguf.quantize(np.ascontiguousarray(array), kind), kind) if packs else array
    return write(path, architecture, converted, lambda writer: _describe(writer, config, split_kv_b), **options)


def _rearranged(config, tensors, architecture, split_kv_b):
    stacks = {}
    for name, array in tensors.items():
        if expert := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            stacks.setdefault(expert[1] + expert[3], {})[int(expert[2])] = array
        elif architecture == "llama" and (".q_proj." in name or ".k_proj." in name):
            heads = config.num_attention_heads if ".q_proj." in name else config.num_key_value_heads
            halves = np.split(array.reshape(heads, -1, *array.shape[1:]), 2, axis=1)
            yield name, np.stack(halves, axis=2).reshape(array.shape)
        elif "kv_b_proj" in name and split_kv_b:
            heads = array.reshape(config.num_attention_heads, -1, config.kv_lora_rank)
            yield name.replace("kv_b", "k_b"), heads[:, : config.qk_nope_head_dim].swapaxes(1, 2)
            yield name.replace("kv_b", "v_b"), heads[:, config.qk_nope_head_dim :]
        else:
            yield name, array.squeeze()
    for name, experts in stacks.items():
        yield name, np.stack([experts[number] for number in sorted(experts)])


def _describe(writer, config, split_kv_b):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_token_list([f"token{number}" for number in range(config.vocab_size)])
    if config.model_type != "llama":
        writer.add_expert_count(4)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if not config.model_type.startswith("deepseek"):
        writer.add_head_count_kv(config.num_key_value_heads)
        if getattr(config, "head_dim", None):
            writer.add_key_length(config.head_dim)
        return
    key, value = config.qk_nope_head_dim + config.qk_rope_head_dim, config.v_head_dim
    if split_kv_b:
        writer.add_key_length_mla(key)
        writer.add_value_length_mla(value)
        key, value = config.kv_lora_rank + config.qk_rope_head_dim, config.kv_lora_rank
    writer.add_head_count_kv(1 if split_kv_b else config.num_attention_heads)
    writer.add_key_length(key)
    writer.add_value_length(value)
    writer.add_rope_dimension_count(config.qk_rope_head_dim)
    writer.add_kv_lora_rank(config.kv_lora_rank)
    writer.add_expert_shared_count(config.n_shared_experts)
    if config.q_lora_rank:
        writer.add_q_lora_rank(config.q_lora_rank)
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)
