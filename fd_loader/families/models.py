"""The families. Each reads like its model's diagram, and knows nothing of ranks or engines."""

from __future__ import annotations

from dataclasses import replace

from fd_loader.checkpoint.config import Config
from fd_loader.families.blocks import (
    NORM,
    Model,
    Modules,
    attention,
    column,
    decoder,
    experts,
    factorized_attention,
    gated,
    hidden,
    latent_attention,
    mlp,
    moe,
    replicated,
    router,
    row,
    stacked,
    under,
)
from fd_loader.sharding.modules import Span


def llama(config: Config) -> Model:
    return decoder(config, attention(config) | mlp(config))


def qwen_moe(config: Config) -> Model:
    shared = mlp(config, "mlp.shared_expert", config.size("shared_expert_intermediate_size", 0))
    shared |= router(config, "mlp.shared_expert_gate")
    return decoder(config, attention(config) | mlp(config) | moe(config, config.size("moe_intermediate_size")) | shared)


def mixtral(config: Config) -> Model:
    inner = config.size("intermediate_size")
    published = experts("block_sparse_moe", gated(config, inner, ("w1", "w3", "w2")))
    return decoder(config, attention(config) | moe(config, inner) | router(config, "block_sparse_moe.gate") | published)


def granite_moe(config: Config) -> Model:
    parts = gated(config, config.size("intermediate_size"))
    routed = stacked("block_sparse_moe", {"input_linear": parts["gate_up_proj"], "output_linear": parts["down_proj"]})
    return decoder(config, attention(config) | router(config, "block_sparse_moe.router.layer") | routed)


def gpt_oss(config: Config) -> Model:
    width, inner = hidden(config), Span(config.size("intermediate_size"), noun="intermediate features")
    routed = {
        "gate_up_proj": column(width, replace(inner, unit=2)),  # gate and up alternate, so a cut keeps pairs
        "down_proj": replace(row(inner, width), bias_once=True),
    }
    routed = {name: replace(module, input_first=True) for name, module in routed.items()}
    return decoder(config, attention(config) | router(config, "mlp.router") | stacked("mlp.experts", routed))


def step3(config: Config) -> Model:
    routed = router(config, "moe.gate") | stacked("moe", gated(config, config.size("moe_intermediate_size")))
    shared = mlp(config, "share_expert", config.size("share_expert_dim", 0))
    return decoder(config, factorized_attention(config) | mlp(config) | routed | shared)


def step3_vl(config: Config) -> Model:
    """The vision tower is whole on every rank."""
    text = step3(config)
    block = dict.fromkeys(["self_attn.qkv_proj", "self_attn.out_proj", "mlp.fc1", "mlp.fc2"], replicated())
    tables = dict.fromkeys(["patch_embedding", "position_embedding", "class_embedding"], NORM)
    projector = {"vit_downsampler": NORM, "vit_downsampler2": NORM, "vit_large_projector": replicated()}
    vision = under("vision_model.transformer.layers.*", block) | under("vision_model.embeddings", tables)
    return replace(text, top=text.top | vision | projector)


def deepseek(config: Config) -> Model:
    inner = config.size("moe_intermediate_size")
    shared = mlp(config, "mlp.shared_experts", inner * config.size("n_shared_experts", 0))
    return decoder(config, latent_attention(config) | mlp(config) | moe(config, inner) | shared)


def glm4_moe(config: Config) -> Model:
    inner = config.size("moe_intermediate_size")
    layer = (
        attention(config) | moe(config, inner) | _dense_and_shared(config, inner * config.size("n_shared_experts", 0))
    )
    return decoder(config, layer, sequence_parallel_from=config.size("first_k_dense_replace", 0))


def ernie(config: Config) -> Model:
    inner = config.sizes("moe_intermediate_size", 0)[0]
    layer = attention(config) | _dense_and_shared(config, inner * config.size("moe_num_shared_experts", 0))
    if inner:
        layer |= moe(config, inner) | under("mlp", {"moe_statics": NORM}, "ffn")
    return decoder(config, layer, sequence_parallel_from=min(config.sizes("moe_layer_start_index", 0)))


def ernie_vl(config: Config) -> Model:
    text = ernie(config)
    images = experts("mlp", gated(config, config.sizes("moe_intermediate_size")[-1]), group=1)
    routers = router(config, "mlp.gate", input_first=True) | router(config, "mlp.gate.weight_1", input_first=True)
    return replace(text, layer=text.layer | images | routers, top=text.top | _ernie_vision(config))


def _dense_and_shared(config: Config, shared_width: int) -> Modules:
    dense = mlp(config, whole_with_sequences=True)
    return dense | mlp(config, "mlp.shared_experts", shared_width, whole_with_sequences=True)


def _ernie_vision(config: Config) -> Modules:
    vision = config.section("vision_config")
    if not vision.values:
        return {}
    width = Span(vision.size("embed_dim", vision.size("hidden_size", 0)))
    heads = Span(vision.size("num_heads"), width.size // vision.size("num_heads"), "vision heads")
    inner = Span(width.size * vision.size("mlp_ratio", 4), noun="vision features")
    merged = Span(config.size("pixel_hidden_size", width.size) * config.size("spatial_conv_size", 2) ** 2)
    block = {
        "attn.qkv": column(width, heads, heads, heads),
        "attn.proj": row(heads, width),
        "mlp.fc1": column(width, inner),
        "mlp.fc2": row(inner, width),
    }
    resampler = {
        "spatial_linear.0": row(merged, merged),
        **dict.fromkeys(["spatial_linear.*", "temporal_linear.*", "mlp"], replicated()),
        **dict.fromkeys(["spatial_linear.3", "temporal_linear.3"], NORM),
    }
    patches = {"vision_model.patch_embed.proj": replicated()}
    return under("vision_model.blocks.*", block) | patches | under("resampler_model", resampler)
