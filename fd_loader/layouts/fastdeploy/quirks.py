"""The families that the layout covers, and where FastDeploy's model of each departs from the usual one."""

from __future__ import annotations

from typing import NamedTuple


class Quirks(NamedTuple):
    root: str = "model"
    router_fp32: bool = False
    routing_bias: str = "mlp.gate.e_score_correction_bias"
    flat_draft: bool = False
    """A draft's norms and joining matrix lie directly under the root, and it ends in the main model's norm."""


_ERNIE = Quirks("ernie", router_fp32=True, routing_bias="mlp.experts.gate_correction_bias", flat_draft=True)
QUIRKS = {
    "ernie4_5": _ERNIE,
    "ernie4_5_moe": _ERNIE,
    "qwen2": Quirks("qwen2"),
    "deepseek_v3": Quirks(router_fp32=True),
    **dict.fromkeys(["qwen3", "qwen3_moe", "glm4_moe", "llama", "mistral", "mixtral", "granitemoe"], Quirks()),
}
