"""The `config.json` of TensorRT-LLM's DeepSeek-V2 checkpoint."""

from __future__ import annotations

from typing import Any

from fd_loader.checkpoint.config import Config
from fd_loader.errors import LoaderError
from fd_loader.placement import Placement
from fd_loader.tensor.dtypes import DType

_SIZES = (
    "num_attention_heads",
    "hidden_size",
    "intermediate_size",
    "vocab_size",
    "max_position_embeddings",
    "kv_lora_rank",
    "qk_nope_head_dim",
    "qk_rope_head_dim",
    "v_head_dim",
)
_YARN = {
    "beta_fast": 32,
    "beta_slow": 1,
    "factor": None,
    "mscale": 1,
    "mscale_all_dim": 0,
    "original_max_position_embeddings": 4096,
}
"""With DeepSeek's defaults."""
_NORMALIZATIONS = {"greedy": (0, 1), "group_limited_greedy": (3, 4)}
"""By `topk_method`, plain and renormalized: NONE and RENORMALIZE; DEVICE_LIMITED and DEVICE_LIMITED_RENORM."""


def engine_config(
    config: Config, placement: Placement, dtype: DType, embedding_axis: int | None = None
) -> dict[str, Any]:
    """The config that all ranks of `placement`'s layout share."""
    parallel_embedding = {"use_parallel_embedding": True, "embedding_sharding_dim": embedding_axis}
    return {
        "architecture": "DeepseekV2ForCausalLM",
        "dtype": dtype.name,
        "logits_type": "float32",
        "position_embedding_type": "rope_gpt_neox",
        "hidden_act": "swiglu",
        "num_hidden_layers": config.layers,
        **{key: config.size(key) for key in _SIZES},
        "num_key_value_heads": config.size("num_key_value_heads", config.size("num_attention_heads")),
        "q_lora_rank": config.size("q_lora_rank", 0) or None,
        "norm_epsilon": _positive(config, "rms_norm_eps", 1e-6),
        **_rotary(config),
        **_routing(config),
        **({} if embedding_axis is None else parallel_embedding),
        "mapping": {
            "world_size": placement.tp_size * placement.pp_size,
            "tp_size": placement.tp_size,
            "pp_size": placement.pp_size,
            "moe_tp_size": placement.expert_tp[0],
            "moe_ep_size": placement.ep_size,
        },
    }


def _rotary(config: Config) -> dict[str, Any]:
    """transformers 5 keeps both the base and the scaling in `rope_parameters`."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    kind = rope.text("type") or rope.text("rope_type") or "default"
    if kind not in ("default", "yarn"):
        raise LoaderError(f"{config.origin}: TensorRT-LLM's DeepSeek-V2 scales positions by yarn only, not {kind!r}")
    scaling = None
    if kind == "yarn":
        scaling = {key: rope.get(key, default) for key, default in _YARN.items()}
        scaling |= {"factor": _positive(rope, "factor"), "type": "yarn"}
    return {"rotary_base": _positive(config, "rope_theta", rope.get("rope_theta", 10000.0)), "rotary_scaling": scaling}


def _routing(config: Config) -> dict[str, Any]:
    method, top_k = config.text("topk_method") or "greedy", config.size("num_experts_per_tok")
    factor = _positive(config, "routed_scaling_factor", 1.0)
    if method not in _NORMALIZATIONS:
        raise LoaderError(f"{config.origin}: topk_method must be {' or '.join(_NORMALIZATIONS)}, not {method!r}")
    if method == "greedy" and factor != 1:
        raise LoaderError(f"{config.origin}: TensorRT-LLM's greedy routing needs routed_scaling_factor 1, not {factor}")
    return {
        "moe_num_experts": sum(config.experts),
        "moe_inter_size": config.size("moe_intermediate_size"),
        "moe_num_shared_experts": config.size("n_shared_experts", 0),
        "moe_top_k": top_k,
        "moe_n_group": config.size("n_group", 1),
        "moe_topk_group": config.size("topk_group", 1),
        "moe_routed_scaling_factor": factor,
        "moe_renorm_mode": _NORMALIZATIONS[method][top_k > 1 and config.flag("norm_topk_prob")],
    }


def _positive(config: Config, key: str, default: float | None = None) -> float:
    value = config.get(key, default)
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise LoaderError(f"{config.origin}: {key} must be a positive number, not {value!r:.80}")
    return value
