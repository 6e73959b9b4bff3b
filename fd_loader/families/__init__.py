"""What each tensor of a model is."""

from __future__ import annotations

from collections.abc import Callable

from fd_loader.checkpoint.config import Config
from fd_loader.families import models
from fd_loader.families.blocks import Model

FAMILIES: dict[str, Callable[[Config], Model]] = {
    "deepseek_v2": models.deepseek,
    "deepseek_v3": models.deepseek,
    "deepseek_v32": models.deepseek,
    "ernie4_5": models.ernie,
    "ernie4_5_moe": models.ernie,
    "ernie4_5_moe_vl": models.ernie_vl,
    "ernie4_5_vl_moe": models.ernie_vl,
    "glm4_moe": models.glm4_moe,
    "gpt_oss": models.gpt_oss,
    "granitemoe": models.granite_moe,
    "llama": models.llama,
    "mistral": models.llama,
    "mixtral": models.mixtral,
    "qwen2": models.llama,
    "qwen2_moe": models.qwen_moe,
    "qwen3": models.llama,
    "qwen3_moe": models.qwen_moe,
    "qwen3_vl_moe": models.qwen_moe,
    "step3_text": models.step3,
    "step3_vl": models.step3_vl,
}
"""By the config's `model_type`."""


def family_of(config: Config) -> str | None:
    """The config's key in `FAMILIES`. Without a known `model_type`, `Qwen3MoeForCausalLM` stands for `qwen3_moe`."""
    if config.text("model_type") in FAMILIES:
        return config.text("model_type")
    stem = config.architecture.partition("For")[0].replace("_", "").lower()
    return next((name for name in FAMILIES if name.replace("_", "") == stem), None)
