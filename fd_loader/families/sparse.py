"""MoE families in which every layer has the same grouped-query attention."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from fd_loader.checkpoint.config import Config
from fd_loader.families.blocks import (
    NORMS,
    Model,
    Modules,
    also_as,
    biased,
    channels,
    choice_bias,
    decoder,
    experts,
    gated,
    head_spans,
    mlp,
    moe,
    router,
    stacked,
    under,
)
from fd_loader.families.mixers import apart, gated_queries, in_attention, output_gate, wide_norms
from fd_loader.families.purposes import ROUTING_BIAS


def routed(config: Config, *router_extras: str, shared: int = 0, width: str = "moe_intermediate_size") -> Modules:
    """The dense MLP, the router and its experts, and a shared expert `shared` times as wide as one of those."""
    inner = config.size(width)
    return mlp(config) | moe(config, inner, *router_extras) | mlp(config, "mlp.shared_experts", shared * inner)


def listed_sparse(config: Config) -> Container[int]:
    return {layer for layer, kind in enumerate(config.texts("mlp_layer_types")) if kind == "sparse"}


def _all_sparse(config: Config, layer: Modules, norms: tuple[str, ...] = NORMS) -> Model:
    return decoder(config, layer, norms, sparse_layers=range(config.layers))


def _like_mixtral(config: Config) -> Modules:
    published = gated(config, config.size("intermediate_size"), ("w1", "w3", "w2"))
    layer = routed(config, width="intermediate_size") | experts("block_sparse_moe", published)
    return also_as(layer, {"block_sparse_moe.gate": "mlp.gate"})


def afmoe(config: Config) -> Model:
    layer = apart(config, qk_norm=True) | output_gate(config, "gate_proj")
    layer |= routed(config, shared=config.size("num_shared_experts", 0)) | choice_bias("mlp.expert_bias")
    layer |= router(config, "mlp.router.gate")
    sparse = range(config.sizes("num_dense_layers", config.layers)[0], config.layers)
    return decoder(config, layer, (*NORMS, "pre_mlp_layernorm", "post_mlp_layernorm"), sparse_layers=sparse)


def beam(config: Config) -> Model:
    gate = output_gate(config, "gate_proj") | in_attention(gate_bias=channels(replace(head_spans(config)[0], unit=1)))
    layer = apart(config, qk_norm=True) | gate | routed(config, ROUTING_BIAS)
    norms = (*NORMS, "pre_feedforward_layernorm", "post_feedforward_layernorm")
    return decoder(config, layer, norms, sparse_layers=listed_sparse(config))


def cohere2_moe(config: Config) -> Model:
    """Attention and experts work side by side, after one norm."""
    layer = apart(config) | routed(config, shared=config.size("num_shared_experts", 0), width="intermediate_size")
    layer |= mlp(config, inner=config.size("prefix_dense_intermediate_size", 0))
    return decoder(config, layer, ["input_layernorm"], sparse_layers=listed_sparse(config))


def dots1(config: Config) -> Model:
    return _like_glm(config, apart(config, qk_norm=True))


def glm4v_text(config: Config) -> Model:
    return _like_glm(config, apart(config, qk_norm=config.flag("use_qk_norm"), o_bias=False))


def solar_open(config: Config) -> Model:
    return _like_glm(config, apart(config, o_bias=False))


def _like_glm(config: Config, layer: Modules) -> Model:
    layer |= routed(config, ROUTING_BIAS, shared=config.size("n_shared_experts", 0))
    sparse = range(config.sizes("first_k_dense_replace", config.layers)[0], config.layers)
    return decoder(config, layer, sparse_layers=sparse)


def exaone_moe(config: Config) -> Model:
    layer = apart(config, qk_norm=True) | routed(config, shared=config.size("num_shared_experts", 0))
    layer |= choice_bias(f"mlp.{ROUTING_BIAS}", f"mlp.gate.{ROUTING_BIAS}")
    return decoder(config, layer, sparse_layers=listed_sparse(config))


def granite_shared(config: Config) -> Model:
    return _granite(config, apart(config))


def granite_swa(config: Config) -> Model:
    return _granite(config, apart(config) | in_attention(sinks=channels(replace(head_spans(config)[0], unit=1))))


def _granite(config: Config, layer: Modules) -> Model:
    def linears(inner: int) -> Modules:
        parts = gated(config, inner)
        return {"input_linear": parts["gate_up_proj"], "output_linear": parts["down_proj"]} if inner else {}

    inner = config.size("intermediate_size")
    layer |= router(config, "block_sparse_moe.router.layer") | stacked("block_sparse_moe", linears(inner))
    layer |= router(config, "block_sparse_moe.router") | stacked("block_sparse_moe.experts", gated(config, inner))
    return _all_sparse(config, layer | under("shared_mlp", linears(config.size("shared_intermediate_size", 0)), "ffn"))


def hunyuan(config: Config) -> Model:
    spellings = {
        "self_attn.query_layernorm": "self_attn.q_norm",
        "self_attn.key_layernorm": "self_attn.k_norm",
        "mlp.gate.wg": "mlp.gate",
        "mlp.shared_mlp": "mlp.shared_experts",
    }
    layer = apart(config, qk_norm=True) | routed(config, shared=1, width="intermediate_size")
    return _all_sparse(config, also_as(layer, spellings))


def hy_v3(config: Config) -> Model:
    layer = apart(config, qk_norm=True) | routed(config, shared=config.size("num_shared_experts", 0))
    layer |= choice_bias("mlp.expert_bias", f"mlp.{ROUTING_BIAS}")
    layer = also_as(layer, {"mlp.router.gate": "mlp.gate", "mlp.shared_mlp": "mlp.shared_experts"})
    return decoder(config, layer, sparse_layers=listed_sparse(config))


def kolibri(config: Config) -> Model:
    layer = apart(config, qk_norm=True) | routed(config)
    layer |= mlp(config, "mlp.shared_experts", config.size("shared_expert_intermediate_size"))
    layer |= choice_bias("moe.router.expert_bias", f"mlp.gate.{ROUTING_BIAS}")
    spellings = {"post_attn_norm": "post_self_attn_layernorm", "post_ffn_norm": "post_mlp_layernorm"}
    model = _all_sparse(config, layer, (*NORMS, *spellings.values()))
    return replace(model, layer=also_as(model.layer, spellings))


def llama4(config: Config) -> Model:
    """Its stacks are `[expert, in, out]`. Quantizers store each expert apart, as any other linear layer."""
    parts = gated(config, inner := config.size("intermediate_size"))
    stacks = {name: replace(parts[name], input_first=True) for name in ("gate_up_proj", "down_proj")}
    layer = apart(config) | router(config, "feed_forward.router") | mlp(config, "feed_forward.shared_expert", inner)
    layer |= stacked("feed_forward.experts", stacks) | experts("feed_forward", parts)
    layer |= under("feed_forward", gated(config, config.size("intermediate_size_mlp")), "ffn", layers="dense")
    return decoder(config, layer, sparse_layers=config.sizes("moe_layers") if config.get("moe_layers") else ())


def mellum(config: Config) -> Model:
    return decoder(config, apart(config, qk_norm=True) | routed(config), sparse_layers=listed_sparse(config))


def minicpm5(config: Config) -> Model:
    layer = apart(config) | gated_queries(config)
    layer |= routed(config, ROUTING_BIAS, shared=config.size("n_shared_experts", 0))
    layer = also_as(layer, {"self_attn.q_gate_proj": "self_attn.q_proj"})
    return decoder(config, layer, sparse_layers=listed_sparse(config))


def minimax_m2(config: Config) -> Model:
    bias = choice_bias(f"block_sparse_moe.{ROUTING_BIAS}", f"mlp.{ROUTING_BIAS}")
    return _all_sparse(config, apart(config) | wide_norms(config) | _like_mixtral(config) | bias)


def olmoe(config: Config, norms: tuple[str, ...] = NORMS) -> Model:
    return _all_sparse(config, apart(config) | wide_norms(config) | routed(config, width="intermediate_size"), norms)


def flex_olmo(config: Config) -> Model:
    return olmoe(config, ("post_attention_layernorm", "post_feedforward_layernorm"))


def phimoe(config: Config) -> Model:
    model = _all_sparse(config, apart(config) | _like_mixtral(config) | router(config, "mlp.router"))
    return replace(model, layer=model.layer | biased({name: model.layer[name] for name in NORMS}))
