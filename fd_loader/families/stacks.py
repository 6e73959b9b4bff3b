"""Where models without rules keep their experts, if their names do not show it."""

from __future__ import annotations

from dataclasses import replace

from fd_loader.checkpoint.config import Config
from fd_loader.families.blocks import WHOLE, Modules
from fd_loader.families.modules import Kind, Module

NAMED_STACK = Module(Kind.WHOLE, role="ffn", routed=True, stacked=True)
"""A stack of experts by its name. That counts only in a layer that has a stack of matrices."""


def _stacks(block: str, *names: str, module: Module = NAMED_STACK) -> Modules:
    return {f"{block}.{name}": module for name in names}


_GRANITE = _stacks("block_sparse_moe", "input_linear", "output_linear")
_STEP = _stacks("moe", "gate_proj", "up_proj", "down_proj")
_BY_MODEL_TYPE = {
    # Each expert is one row of two tables.
    "doge": _stacks("mlp", "down_embed", "up_embed", module=replace(NAMED_STACK)),
    "ergo": _stacks("feed_forward", "up_proj", "down_proj", "expert_output_norm"),
    "granitemoehybrid": _GRANITE,
    "granitemoeshared": _GRANITE,
    # Its attention has experts too. They have a router of their own, and stay with the attention.
    "jetmoe": _stacks("mlp", "input_linear", "output_linear")
    | _stacks("self_attention.experts", "input_linear", "output_linear", "router.layer", "bias", module=WHOLE),
    # All experts end in the same norm.
    "muse_spark": {"mlp.experts.post_expert_norm": WHOLE},
    "step3p5": _STEP,
    "step3p7": _STEP,
}


def stacks_of(config: Config) -> Modules:
    """By the names within a layer."""
    if config.text("model_type") == "dbrx" and config.experts:
        # The experts' matrices lie end to end, so only the config tells where one stops.
        rows = config.section("ffn_config").size("ffn_hidden_size", 0)
        return _stacks("ffn.experts.mlp", "w1", "v1", "w2", module=replace(NAMED_STACK, rows=rows)) if rows else {}
    return _BY_MODEL_TYPE.get(config.text("model_type"), {})
