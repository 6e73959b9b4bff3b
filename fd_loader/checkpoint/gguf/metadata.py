"""A GGUF file's metadata under the keys of `config.json`."""

from __future__ import annotations

from typing import Any

from fd_loader.checkpoint.config import Config
from fd_loader.formats.gguf import Header

MODELS = {
    "llama": ("LlamaForCausalLM", None),
    "mixtral": ("MixtralForCausalLM", "num_local_experts"),
    "qwen2": ("Qwen2ForCausalLM", None),
    "qwen3": ("Qwen3ForCausalLM", None),
    "qwen2_moe": ("Qwen2MoeForCausalLM", "num_experts"),
    "qwen3_moe": ("Qwen3MoeForCausalLM", "num_experts"),
    "deepseek_v2": ("DeepseekV2ForCausalLM", "n_routed_experts"),
    "deepseek_v3": ("DeepseekV3ForCausalLM", "n_routed_experts"),
}
"""For each `model_type` whose names we restore: its class, and its key for the number of experts."""

_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "rope_theta": "rope.freq_base",
    "vocab_size": "vocab_size",
    "num_nextn_predict_layers": "nextn_predict_layers",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "n_shared_experts": "expert_shared_count",
    "n_group": "expert_group_count",
    "topk_group": "expert_group_used_count",
    "routed_scaling_factor": "expert_weights_scale",
    "norm_topk_prob": "expert_weights_norm",
    "first_k_dense_replace": "leading_dense_block_count",
    "q_lora_rank": "attention.q_lora_rank",
    "kv_lora_rank": "attention.kv_lora_rank",
}
_SIGMOID_GATE = 2


def config_of(header: Header, origin: str) -> Config:
    """The sizes that planning needs. The file's own keys are in the section `gguf`."""
    architecture = Config(header.metadata, origin).text("general.architecture")
    own = Config({key.removeprefix(f"{architecture}."): value for key, value in header.metadata.items()}, origin)
    model_type = _model_type(architecture, own)
    if model_type not in MODELS:
        # The prefix keeps a family of the same name from being applied to GGUF's own tensor names.
        values = {"model_type": f"gguf/{architecture}", "num_experts": own.get("expert_count")}
        values["num_hidden_layers"] = own.get("block_count")
        return Config({**values, "gguf": header.metadata}, origin)

    class_name, experts_key = MODELS[model_type]
    values = {ours: own.get(theirs) for ours, theirs in _KEYS.items()} | _shown_by_tensors(header)
    values |= {"model_type": model_type, "architectures": [class_name], "gguf": header.metadata}
    values["num_hidden_layers"] = own.size("block_count", 0) - own.size("nextn_predict_layers", 0)
    if experts_key:
        values[experts_key] = own.get("expert_count")
    if architecture == "deepseek2":
        values |= _latent_heads(own)
    return Config({key: value for key, value in values.items() if value is not None}, origin)


def _model_type(architecture: str, own: Config) -> str:
    if architecture == "llama" and own.get("expert_count"):
        return "mixtral"
    if architecture == "deepseek2":
        return "deepseek_v3" if own.get("expert_gating_func") == _SIGMOID_GATE else "deepseek_v2"
    return architecture.replace("moe", "_moe")


def _shown_by_tensors(header: Header) -> dict[str, Any]:
    """Older converters leave these sizes out. Each is the number of rows of some matrix."""
    keys = {
        "token_embd.weight": "vocab_size",
        "ffn_up_exps.weight": "moe_intermediate_size",
        "ffn_up_shexp.weight": "shared_expert_intermediate_size",
    }
    values: dict[str, Any] = {"tie_word_embeddings": "output.weight" not in header.tensors}
    for name, tensor in header.tensors.items():
        if (key := keys.get(name.split(".", 2)[-1] if name.startswith("blk.") else name)) and tensor.ndim > 1:
            values[key] = tensor.shape[-2]
    return values


def _latent_heads(own: Config) -> dict[str, Any]:
    """Files that split `kv_b_proj` describe the absorbed attention, of one KV head, and the model's in `*_mla`."""
    key, value = (own.size(f"attention.{x}_length_mla", own.size(f"attention.{x}_length", 0)) for x in ("key", "value"))
    rotary = own.size("rope.dimension_count", 0)
    return {
        "qk_rope_head_dim": rotary or None,
        "qk_nope_head_dim": key - rotary if key else None,
        "v_head_dim": value or None,
        "num_key_value_heads": own.get("attention.head_count"),
        "head_dim": None,
    }
