"""What each tensor of a model is."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from fd_loader.checkpoint.config import Config
from fd_loader.families import hybrids, latent, models, multimodal, rewards, sparse, vision
from fd_loader.families.blocks import Model

TOLERANT: dict[str, Callable[[Config], Model]] = {
    "afmoe": sparse.afmoe,
    "axk1": latent.axk1,
    "beam": sparse.beam,
    "cohere2_moe": sparse.cohere2_moe,
    "deepseek_v4": latent.deepseek_v4,
    "dots1": sparse.dots1,
    "exaone_moe": sparse.exaone_moe,
    "flex_olmo": sparse.flex_olmo,
    "glm4v_moe": multimodal.glm4v_moe,
    "granitemoe_swa": sparse.granite_swa,
    "granitemoeshared": sparse.granite_shared,
    "hunyuan_v1_moe": sparse.hunyuan,
    "hy_v3": sparse.hy_v3,
    "kimi_k25": multimodal.kimi_k25,
    "kolibri1": sparse.kolibri,
    "laguna": hybrids.laguna,
    "llama4": multimodal.llama4,
    "llama4_text": sparse.llama4,
    "mellum": sparse.mellum,
    "mimo_v2_flash": hybrids.mimo_v2,
    "minicpm5_moe": sparse.minicpm5,
    "minimax_m2": sparse.minimax_m2,
    "mistral4": latent.mistral4,
    "olmoe": sparse.olmoe,
    "phimoe": sparse.phimoe,
    "qwen3_5": multimodal.qwen3_5,
    "qwen3_5_moe": multimodal.qwen3_5,
    "qwen3_5_moe_text": hybrids.qwen3_next,
    "qwen3_5_text": hybrids.qwen3_next,
    "qwen3_next": hybrids.qwen3_next,
    "solar_open": sparse.solar_open,
    "step3p5": hybrids.step3p5,
    "step3p7": multimodal.step3p7,
}
"""Families whose rules follow transformers' classes alone. Their makers also publish variants with code of their own,
so a checkpoint that does not fit counts as a model of no family: it loads whole or by expert, and is never cut."""

FAMILIES: dict[str, Callable[[Config], Model]] = {
    "deepseek_v2": models.deepseek_v2,
    "deepseek_v3": models.deepseek_v3,
    "deepseek_v32": models.deepseek_v32,
    "ernie4_5": models.ernie,
    "ernie4_5_moe": models.ernie,
    "ernie4_5_moe_vl": rewards.ernie_vl,
    "ernie4_5_vl_moe": rewards.ernie_vl,
    "glm4_moe": models.glm4_moe,
    "glm4_moe_lite": models.deepseek_v3,
    "glm_moe_dsa": models.deepseek_v32,
    "gpt_oss": models.gpt_oss,
    "granitemoe": models.granite_moe,
    "llama": models.llama,
    "mistral": models.mistral,
    "mixtral": models.mixtral,
    "paddleocr_vl": vision.paddleocr_vl,
    "qwen2": rewards.qwen2,
    "qwen2_5_vl": vision.qwen2_5_vl,
    "qwen2_moe": models.qwen2_moe,
    "qwen3": models.qwen3,
    "qwen3_moe": models.qwen3_moe,
    "qwen3_vl": vision.qwen3_vl,
    "qwen3_vl_moe": vision.qwen3_vl_moe,
    "step3_text": models.step3,
    "step3_vl": models.step3_vl,
    **TOLERANT,
}
"""By the config's `model_type`."""

ALIASES = {"kimi_k2": "deepseek_v3"}
"""Model types that are another's architecture in every respect."""

_ATTENTION_DEFAULTS = {
    "qwen3": {"head_dim": 128},
    "qwen3_moe": {"num_key_value_heads": 4},
    **{name: {"num_key_value_heads": 8} for name in ("mistral", "mixtral", "glm4_moe")},
    "ernie4_5": {"head_dim": 128, "num_key_value_heads": 2},
    "gpt_oss": {"head_dim": 64, "num_key_value_heads": 8},
}


def family_of(config: Config) -> str | None:
    """The config's key in `FAMILIES`. Without a known `model_type`, `Qwen3MoeForCausalLM` stands for `qwen3_moe`."""
    if (model_type := ALIASES.get(config.text("model_type"), config.text("model_type"))) in FAMILIES:
        return model_type
    stem = config.architecture.partition("For")[0].replace("_", "").lower()
    return next((name for name in FAMILIES if name.replace("_", "") == stem), None)


def ties_by_default(config: Config) -> bool:
    """What a config without `tie_word_embeddings` means. Few of the model classes that we know tie."""
    family = family_of(config)
    return not (family and config.architecture) or family.startswith(("ernie", "cohere", "kimi"))


def with_class_defaults(config: Config, key_shape: tuple[int, ...]) -> Config:
    """A config may leave out sizes that are its class's defaults. The shape of a `k_proj` must confirm them."""
    defaults = _ATTENTION_DEFAULTS.get(family_of(config) or "", {})
    filled = replace(config, values={**defaults, **config.values})
    heads = config.size("num_attention_heads", 1)
    keys = filled.get("num_key_value_heads", heads), filled.get("head_dim", config.size("hidden_size", 0) // heads)
    return filled if all(type(size) is int for size in keys) and math.prod(keys) in key_shape else config


def qkv_runs(config: Config, root: str | None, kv_heads: int) -> int | None:
    """How many runs of Q, K and V follow one another in a fused matrix, or None if its writer's order is not known.

    ERNIE's releases and FastDeploy store all of Q, then K, then V. PaddleFormers stores a run for each KV head, since
    1.0 in the families below. Its other models, and PaddleNLP's, may do either.
    """
    version = config.text("paddleformers_version")
    if kv_heads == 1 or root == "ernie." or not (version or config.get("paddlenlp_version")):
        return 1
    grouped = family_of(config) in ("ernie4_5", "ernie4_5_moe", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "glm4_moe")
    return kv_heads if grouped and version and not version.startswith("0.") else None
