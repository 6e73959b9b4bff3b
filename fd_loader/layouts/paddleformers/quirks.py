"""The families that the layout covers, and where PaddleFormers' model of each departs from transformers' files."""

from __future__ import annotations

from typing import NamedTuple


class Quirks(NamedTuple):
    fused: bool = True
    """Q, K and V are one matrix, one KV head after another. So are the gate and then the up projection."""
    router: str = "mlp.gate"
    router_fp32: bool = True
    router_input_first: bool = True
    stacks: bool = False
    """A layer's experts share their parameters."""
    draft: bool = False
    """The draft (MTP) blocks are part of the model."""


QUIRKS = {
    "deepseek_v3": Quirks(fused=False),
    "ernie4_5": Quirks(),
    "ernie4_5_moe": Quirks(draft=True),
    "glm4_moe": Quirks(router_input_first=False),
    "gpt_oss": Quirks(fused=False, router="mlp.router", router_fp32=False, router_input_first=False, stacks=True),
    "llama": Quirks(fused=False),
    **dict.fromkeys(["qwen2", "qwen2_moe", "qwen3", "qwen3_moe"], Quirks()),
}

DRAFT_NAMES = {"enorm": "mtp_emb_norm", "hnorm": "mtp_hidden_norm", "eh_proj": "mtp_linear_proj"}
"""What joins a draft block to the main model lies beside the blocks, in lists of its own."""
