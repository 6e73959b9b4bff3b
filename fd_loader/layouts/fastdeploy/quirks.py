"""The models that the layout covers, and where FastDeploy's class for each departs from the usual one."""

from __future__ import annotations

from typing import NamedTuple


class Quirks(NamedTuple):
    root: str = "model"
    router: str = "gate"
    router_fp32: bool = False
    routing_bias: str = "mlp.gate.e_score_correction_bias"
    expert_blocks: tuple[str, ...] = ("mlp",)
    """Where each group of experts lies with its router: text, then images."""
    alternating_experts: bool = False
    """An expert's gate and up take turns in one matrix. FastDeploy can neither cut such experts nor share them out."""
    indexer: bool = False
    layer_norms_fp32: bool = False
    scores: bool = False
    """It ends in a reward head, and has no `lm_head`."""
    flat_draft: bool = False
    """A draft's norms and joining matrix lie directly under the root, and it ends in the main model's norm."""


_ERNIE = Quirks("ernie", router_fp32=True, routing_bias="mlp.experts.gate_correction_bias", flat_draft=True)
_ERNIE_VL = _ERNIE._replace(
    routing_bias="mlp.gate_correction_bias", expert_blocks=("mlp.text_fused_moe", "mlp.image_fused_moe")
)
QUIRKS = {
    **dict.fromkeys(["ernie4_5", "ernie4_5_moe"], _ERNIE),
    "ernie4_5_moe_vl": _ERNIE_VL,
    "qwen2": Quirks("qwen2"),
    **dict.fromkeys(["deepseek_v3", "glm4_moe_lite"], Quirks(router_fp32=True)),
    **dict.fromkeys(["deepseek_v32", "glm_moe_dsa"], Quirks(router_fp32=True, indexer=True)),
    "gpt_oss": Quirks(router="router", router_fp32=True, alternating_experts=True),
    **dict.fromkeys(["qwen3", "qwen3_moe", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "paddleocr_vl"], Quirks()),
    **dict.fromkeys(["glm4_moe", "llama", "mistral", "mixtral", "granitemoe"], Quirks()),
}
"""By family."""

REWARD_QUIRKS = {
    "Qwen2ForProcessRewardModel": Quirks(scores=True),
    "Ernie4_5_VLMoeForProcessRewardModel": _ERNIE_VL._replace(scores=True, layer_norms_fp32=True),
}
"""By class, since they share their families with others."""

CLASSES = {
    *("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM", "Ernie4_5_MoeForCausalLM", "Ernie4_5_MTPForCausalLM"),
    *("Ernie4_5_VLMoeForConditionalGeneration", "PaddleOCRVLForConditionalGeneration"),
    *("Qwen2ForCausalLM", "Qwen3ForCausalLM", "Qwen3MoeForCausalLM", "Qwen2_5_VLForConditionalGeneration"),
    *("Qwen3VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"),
    *("DeepseekV3ForCausalLM", "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM", "Glm4MoeLiteForCausalLM"),
    *("Glm4MoeForCausalLM", "Glm4MTPForCausalLM", "GptOssForCausalLM", *REWARD_QUIRKS),
}
"""FastDeploy's classes whose own loading is known to end in the layout's parameters."""
