"""The families. Each reads like its model's diagram, and knows nothing of ranks or engines."""

from __future__ import annotations

from dataclasses import replace

from fd_loader.checkpoint.config import Config
from fd_loader.families.blocks import (
    WHOLE,
    Model,
    Modules,
    attention,
    biased,
    by_layer,
    column,
    decoder,
    experts,
    factorized_attention,
    gated,
    hidden,
    latent_attention,
    mlp,
    moe,
    needed,
    replicated,
    router,
    routing_bias,
    row,
    stacked,
    under,
)
from fd_loader.families.modules import Span
from fd_loader.families.purposes import ROUTING_BIAS


def llama(config: Config) -> Model:
    return decoder(config, _usual_attention(config) | biased(mlp(config), config.flag("mlp_bias")))


def mistral(config: Config) -> Model:
    return decoder(config, attention(config) | mlp(config))


def qwen2(config: Config) -> Model:
    return decoder(config, attention(config, qkv_bias=True) | mlp(config))


def qwen3(config: Config) -> Model:
    return decoder(config, _usual_attention(config, qk_norm=True) | mlp(config))


def qwen2_moe(config: Config) -> Model:
    shared = mlp(config, "mlp.shared_expert", config.size("shared_expert_intermediate_size", 0))
    gate = needed(replicated(hidden(config), Span(1)), shared)
    shared |= under("mlp", {"shared_expert_gate": gate}, "ffn", layers="sparse")
    return _qwen_moe(config, attention(config, qkv_bias=config.flag("qkv_bias", default=True)) | shared)


def qwen3_moe(config: Config) -> Model:
    # Caches and rank folders exist of models that name no class and have no QK norms, and they must keep opening.
    layer = _usual_attention(config, qk_norm=bool(config.architecture))
    parts = tuple(f"visual.{part}." for part in ("patch_embed", "pos_embed", "blocks.0", "merger"))
    return replace(_qwen_moe(config, layer), towers=("visual",), tower_parts=parts)


def _qwen_moe(config: Config, layer: Modules) -> Model:
    step, dense = config.size("decoder_sparse_step", 1), config.get("mlp_only_layers") or []
    sparse = set(range(step - 1, config.layers, step)).difference(config.sizes("mlp_only_layers") if dense else ())
    return decoder(
        config, layer | mlp(config) | moe(config, config.size("moe_intermediate_size")), sparse_layers=sparse
    )


def mixtral(config: Config) -> Model:
    inner = config.size("intermediate_size")
    published = experts("block_sparse_moe", gated(config, inner, ("w1", "w3", "w2")))
    layer = attention(config) | moe(config, inner) | router(config, "block_sparse_moe.gate") | published
    return decoder(config, layer, sparse_layers=range(config.layers))


def granite_moe(config: Config) -> Model:
    parts = gated(config, config.size("intermediate_size"))
    published = {"input_linear": parts["gate_up_proj"], "output_linear": parts["down_proj"]}
    layer = _usual_attention(config)
    layer |= router(config, "block_sparse_moe.router.layer") | stacked("block_sparse_moe", published)
    layer |= router(config, "block_sparse_moe.router") | stacked("block_sparse_moe.experts", parts)
    return decoder(config, layer, sparse_layers=range(config.layers))


def gpt_oss(config: Config) -> Model:
    width, inner = hidden(config), Span(config.size("intermediate_size"), noun="intermediate features")
    routed = {
        "gate_up_proj": column(width, replace(inner, unit=2)),  # gate and up alternate, so a cut keeps pairs
        "down_proj": replace(row(inner, width), bias_once=True),
    }
    routed = biased({name: replace(module, input_first=True) for name, module in routed.items()})
    bias = config.flag("attention_bias", default=True)
    layer = attention(config, qkv_bias=bias, o_bias=bias)
    layer["self_attn.sinks"] = replace(layer["self_attn.sinks"], needs=("weight",))
    layer |= router(config, "mlp.router", "bias") | stacked("mlp.experts", routed)
    return decoder(config, layer, sparse_layers=range(config.layers))


def step3(config: Config) -> Model:
    routed = router(config, "moe.gate") | stacked("moe", gated(config, config.size("moe_intermediate_size")))
    shared = mlp(config, "share_expert", config.size("share_expert_dim", 0))
    return decoder(config, factorized_attention(config) | mlp(config) | routed | shared)


def step3_vl(config: Config) -> Model:
    """The vision tower is whole on every rank."""
    text = step3(config)
    block = dict.fromkeys(["self_attn.qkv_proj", "self_attn.out_proj", "mlp.fc1", "mlp.fc2"], replicated())
    block |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], WHOLE)
    tables = dict.fromkeys(["patch_embedding", "position_embedding", "class_embedding"], WHOLE)
    projector = {"vit_downsampler": WHOLE, "vit_downsampler2": WHOLE, "vit_large_projector": replicated()}
    vision = under("vision_model.transformer.layers.*", block) | under("vision_model.embeddings", tables)
    return replace(text, top=text.top | vision | projector, towers=("vision_model", *projector))


def deepseek_v2(config: Config) -> Model:
    return _deepseek(config, latent_attention(config), "greedy")


def deepseek_v3(config: Config) -> Model:
    return _deepseek(config, latent_attention(config), "noaux_tc")


def deepseek_v32(config: Config) -> Model:
    """Some of GLM-5's layers have no indexer, and attend to what the layer before chose."""
    model = _deepseek(config, latent_attention(config, indexer=True), "noaux_tc")
    optional = {name: needed(module, False) for name, module in model.layer.items() if ".indexer." in name}
    return by_layer(model, _with_indexer(config), lambda own: {} if own else optional)


def _with_indexer(config: Config) -> list[bool]:
    kinds = config.get("indexer_types") or config.get("index_topk_pattern")
    if isinstance(kinds, str | list):
        return [kind not in ("shared", "S") for kind in kinds]
    step, offset = config.size("index_topk_freq", 0) or 1, config.sizes("index_skip_topk_offset", 2)[0]
    return [max(layer - offset + 1, 0) % step == 0 for layer in range(config.layers)]


def _deepseek(config: Config, layer: Modules, usual_routing: str) -> Model:
    inner = config.size("moe_intermediate_size")
    bias = [ROUTING_BIAS] if (config.text("topk_method") or usual_routing) == "noaux_tc" else []
    shared = mlp(config, "mlp.shared_experts", inner * config.size("n_shared_experts", 0))
    sparse = _from_first_sparse(config, "first_k_dense_replace", "moe_layer_freq")
    plain = biased(mlp(config) | shared, usual_routing == "greedy" and config.flag("mlp_bias"))  # V3 ignores the flag
    return decoder(config, layer | plain | moe(config, inner, *bias), sparse_layers=sparse)


def glm4_moe(config: Config) -> Model:
    inner = config.size("moe_intermediate_size")
    layer = attention(config, qkv_bias=config.flag("attention_bias"), qk_norm=config.flag("use_qk_norm"))
    layer |= moe(config, inner, ROUTING_BIAS) | _dense_and_shared(config, inner * config.size("n_shared_experts", 0))
    sparse = _from_first_sparse(config, "first_k_dense_replace", "moe_layer_freq")
    return decoder(config, layer, sequence_parallel_from=config.size("first_k_dense_replace", 0), sparse_layers=sparse)


def ernie(config: Config) -> Model:
    inner, bias = config.sizes("moe_intermediate_size", 0)[0], config.flag("use_bias")
    layer = attention(config, qkv_bias=bias, o_bias=bias)
    layer |= biased(_dense_and_shared(config, inner * config.size("moe_num_shared_experts", 0)), bias)
    sparse = range(0)
    if inner and config.experts:
        sparse = _from_first_sparse(config, "moe_layer_start_index", "moe_layer_interval", "moe_layer_end_index")
    if inner:
        statics = routing_bias("mlp.moe_statics", 0) | routing_bias("mlp.gate.moe_statics", 0)
        layer |= moe(config, inner) | _if_aux_free(config, statics)
    first = min(config.sizes("moe_layer_start_index", 0))
    model = decoder(config, layer, sequence_parallel_from=first, sparse_layers=sparse)
    # Its draft ends in the main model's norm.
    return replace(model, layer=model.layer | {"shared_head.norm": needed(model.layer["shared_head.norm"], False)})


def ernie_vl(config: Config) -> Model:
    text = ernie(config)
    widths = config.sizes("moe_intermediate_size")
    layer = text.layer | experts("mlp", gated(config, widths[-1]), group=1)
    statics = routing_bias("mlp.moe_statics", 0, 1)
    for group, (published, block) in enumerate([("mlp.gate", "mlp.text_moe"), ("mlp.gate.weight_1", "mlp.vision_moe")]):
        layer |= router(config, published, group=group, input_first=True)
        # transformers' own form has a block for each group.
        layer |= router(config, f"{block}.gate", group=group)
        layer |= stacked(f"{block}.experts", gated(config, widths[-group]), group)
        statics |= routing_bias(f"{block}.gate.moe_statics", group)
    towers = ("vision_model", "vision_tower", "resampler_model")
    return replace(
        text,
        layer=layer | _if_aux_free(config, statics),
        top=text.top | _ernie_vision(config),
        towers=towers,
        tower_parts=("blocks.0.", "resampler_model."),
    )


def _usual_attention(config: Config, qk_norm: bool = False) -> Modules:
    bias = config.flag("attention_bias")
    return attention(config, qkv_bias=bias, o_bias=bias, qk_norm=qk_norm)


def _from_first_sparse(config: Config, first: str, interval: str, last: str = "") -> range:
    """The layers with experts. Engines count an interval in different ways, so with one the tensors must tell."""
    if config.get(first) is None or config.get(interval, 1) != 1:
        return range(0)
    end = config.get(last, -1)
    ends = [each + 1 for each in (end if isinstance(end, list) else [end]) if isinstance(each, int) and each >= 0]
    return range(max(config.sizes(first)), min([config.layers, *ends]))


def _if_aux_free(config: Config, biases: Modules) -> Modules:
    """transformers' ERNIE always has a routing bias, and no flag for it."""
    wanted = config.flag("moe_use_aux_free", default=bool(config.get("transformers_version")))
    return {name: needed(module, wanted) for name, module in biases.items()}


def _dense_and_shared(config: Config, shared_width: int) -> Modules:
    dense = mlp(config, whole_with_sequences=True)
    return dense | mlp(config, "mlp.shared_experts", shared_width, whole_with_sequences=True)


def _ernie_vision(config: Config) -> Modules:
    vision = config.section("vision_config")
    if not vision.values:
        return {}
    width = Span(vision.size("embed_dim", vision.size("hidden_size", 0)))
    heads = Span(vision.size("num_heads"), width.size // vision.size("num_heads"), "vision heads")
    ratio = vision.size("mlp_ratio", 0)
    inner = Span(width.size * ratio or vision.size("intermediate_size", 4 * width.size), noun="vision features")
    patches = config.size("spatial_conv_size", vision.size("spatial_merge_size", 2)) ** 2
    merged = Span(config.size("pixel_hidden_size", width.size) * patches)
    block = {
        "attn.qkv": column(width, heads, heads, heads),
        "attn.proj": row(heads, width),
        "mlp.fc1": column(width, inner),
        "mlp.fc2": row(inner, width),
        **dict.fromkeys(["norm1", "norm2"], WHOLE),
    }
    tower = under("blocks.*", block) | {"patch_embed.proj": replicated(), "ln": WHOLE}
    resampler = {"mlp": replicated(), "after_norm": WHOLE, "out_norm": WHOLE}
    for kind, first in (("spatial_linear", row(merged, merged)), ("temporal_linear", replicated())):
        # The published names are positions in a sequence, and transformers' are words.
        for names, module in ((("0", "fc1"), first), (("2", "fc2"), replicated()), (("3", "ln"), WHOLE)):
            resampler |= {f"{kind}.{name}": module for name in names}
    return under("vision_model", tower) | under("vision_tower", tower) | under("resampler_model", resampler)
