"""Families whose layers mix tokens in different ways, or with different numbers of heads."""

from __future__ import annotations

from dataclasses import replace

from fd_loader.checkpoint.config import Config
from fd_loader.families.blocks import (
    Model,
    Modules,
    also_as,
    by_layer,
    channels,
    choice_bias,
    decoder,
    gated,
    head_spans,
    hidden,
    mlp,
    replicated,
    stacked,
    under,
)
from fd_loader.families.mixers import apart, delta_net, gated_queries, in_attention, output_gate
from fd_loader.families.modules import Span
from fd_loader.families.purposes import ROUTING_BIAS
from fd_loader.families.sparse import listed_sparse, routed


def qwen3_next(config: Config) -> Model:
    """And Qwen3.5, dense or sparse: a recurrence in most layers, and gated attention in the others."""
    layer = mlp(config)
    if config.experts:
        layer |= routed(config) | mlp(config, "mlp.shared_expert", config.size("shared_expert_intermediate_size"))
        layer |= under("mlp", {"shared_expert_gate": replicated(hidden(config), Span(1))}, "ffn", layers="sparse")
    interval = config.size("full_attention_interval", 4)
    listed = [kind == "linear_attention" for kind in config.texts("layer_types")]

    def mixer(recurs: bool) -> Modules:
        return delta_net(config) if recurs else apart(config, qk_norm=True) | gated_queries(config)

    return by_layer(decoder(config, layer), listed or [(n + 1) % interval > 0 for n in range(config.layers)], mixer)


def step3p5(config: Config) -> Model:
    """Its sliding layers have more heads. StepFun and transformers have different words for most sizes."""
    config = config.changed(num_key_value_heads=config.get("num_attention_groups", config.get("num_key_value_heads")))
    usual = config.size("num_attention_heads")
    sliding = config.section("attention_other_setting").size("num_attention_heads", usual)
    sliding = config.size("num_sliding_attention_heads", sliding)
    heads = [
        config.of_layer(layer).size("num_attention_heads", sliding if kind == "sliding_attention" else usual)
        for layer, kind in enumerate(config.texts("layer_types") or [""] * config.layers)
    ]
    shared = config.size("share_expert_dims", 0) or config.size("share_expert_dim")
    layer = routed(config) | mlp(config, "mlp.shared_experts", shared)
    layer = also_as(layer, {"moe.gate": "mlp.gate", "share_expert": "mlp.shared_experts"})
    layer |= stacked("moe", gated(config, config.size("moe_intermediate_size")))
    layer |= choice_bias("moe.router_bias", f"mlp.gate.{ROUTING_BIAS}")
    return _with_gated_heads(config, layer, heads)


def laguna(config: Config) -> Model:
    layer = routed(config) | mlp(config, "mlp.shared_experts", config.size("shared_expert_intermediate_size"))
    layer = also_as(layer, {"mlp.shared_expert": "mlp.shared_experts"})
    layer |= choice_bias(f"mlp.experts.{ROUTING_BIAS}", f"mlp.gate.{ROUTING_BIAS}")
    heads = config.sizes("num_attention_heads_per_layer", 0)
    return _with_gated_heads(
        config, layer, [*heads] if any(heads) else [config.size("num_attention_heads")] * config.layers
    )


def _with_gated_heads(config: Config, layer: Modules, heads: list[int]) -> Model:
    def mixer(count: int) -> Modules:
        own = config.changed(num_attention_heads=count)
        per_head = config.get("gating", True) in (True, "per-head")
        return apart(own, qk_norm=True) | output_gate(own, "g_proj", per_head=per_head)

    return by_layer(decoder(config, layer, sparse_layers=listed_sparse(config)), heads, mixer)


def mimo_v2(config: Config) -> Model:
    """Its values are narrower than its keys. Sliding layers have twice the KV heads, and sinks."""
    q, k = head_spans(config)
    listed = [kind == "sliding_attention" for kind in config.texts("layer_types")]

    def mixer(slides: bool) -> Modules:
        own = config.changed(num_key_value_heads=k.count * (1 + slides))
        modules = apart(own, o_bias=False, value_size=config.size("v_head_dim"))
        modules |= in_attention(sinks=channels(replace(q, unit=1))) if slides else {}
        return also_as(modules, {"self_attn.attention_sink_bias": "self_attn.sinks"})

    model = decoder(config, routed(config, ROUTING_BIAS), sparse_layers=listed_sparse(config))
    return by_layer(model, listed or [bool(slides) for slides in config.sizes("hybrid_layer_pattern")], mixer)
