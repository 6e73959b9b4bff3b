"""Blocks that mix tokens otherwise than plain attention does: with gates, wide norms, or a recurrence."""

from __future__ import annotations

from dataclasses import replace

from fd_loader.checkpoint.config import Config
from fd_loader.families.blocks import Modules, attention, biased, channels, column, head_spans, hidden, norm, row, under
from fd_loader.families.modules import Module, Span


def apart(config: Config, *, qk_norm: bool = False, o_bias: bool = True, value_size: int = 0) -> Modules:
    """Attention with Q, K and V apart. Each maker that fuses them has an order of its own, so that gets no rule.

    `o_bias` says whether the config's `attention_bias` covers the output projection.
    """
    bias = config.flag("attention_bias")
    modules = attention(config, qkv_bias=bias, o_bias=bias and o_bias, qk_norm=qk_norm, value_size=value_size)
    del modules["self_attn.qkv_proj"]
    return modules


def in_attention(**modules: Module) -> Modules:
    return under("self_attn", modules, "attention")


def wide_norms(config: Config) -> Modules:
    """Norms of all queries and of all keys. A rank holds its heads' part, and ranks must pool their statistics."""
    q, k = head_spans(config)
    return in_attention(q_norm=channels(q), k_norm=channels(k))


def gated_queries(config: Config) -> Modules:
    """Each head's query is followed by the gate for its output."""
    q, _ = head_spans(config)
    return biased(
        in_attention(q_proj=column(hidden(config), replace(q, unit=2 * q.unit))), config.flag("attention_bias")
    )


def output_gate(config: Config, name: str, *, per_head: bool = False) -> Modules:
    """A projection that gates each feature of the heads' outputs, or each head."""
    q, _ = head_spans(config)
    return in_attention(**{name: column(hidden(config), replace(q, unit=1) if per_head else q)})


def delta_net(config: Config) -> Modules:
    """Qwen's gated delta rule. A key head serves several value heads, and they stay together."""
    width, groups = hidden(config), config.size("linear_num_key_heads")
    key_size, value_size = config.size("linear_key_head_dim"), config.size("linear_value_head_dim")
    served = config.size("linear_num_value_heads") // groups
    keys, values, heads = (Span(groups, n, "linear key heads") for n in (key_size, served * value_size, served))
    separate = {
        "in_proj_qkv": column(width, keys, keys, values),
        "in_proj_z": column(width, values),
        "in_proj_b": column(width, heads),
        "in_proj_a": column(width, heads),
    }
    # Qwen3-Next fuses these one key head after another.
    qkvz, ba = replace(keys, unit=2 * (keys.unit + values.unit)), replace(heads, unit=2 * served)
    modules = separate | {
        "in_proj_qkvz": replace(column(width, qkvz), holds=("in_proj_qkv", "in_proj_z")),
        "in_proj_ba": replace(column(width, ba), holds=("in_proj_b", "in_proj_a")),
        "conv1d": channels(keys, keys, values),
        "A_log": channels(heads),
        "dt_bias": channels(heads),
        "norm": norm(value_size),
        "out_proj": replace(row(values, width), whole_with_sequences=True),
    }
    return under("linear_attn", modules, "attention")
