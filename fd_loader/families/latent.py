"""Families beside DeepSeek-V2 and V3 whose attention passes through narrow latents, which every rank computes."""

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
    column,
    decoder,
    experts,
    gated,
    hidden,
    latent_attention,
    norm,
    replicated,
    row,
    under,
)
from fd_loader.families.modules import Span
from fd_loader.families.purposes import ROUTING_BIAS
from fd_loader.families.sparse import listed_sparse, routed


def mistral4(config: Config) -> Model:
    layer = latent_attention(config) | routed(config, shared=config.size("n_shared_experts", 0))
    sparse = range(config.sizes("first_k_dense_replace", config.layers)[0], config.layers)
    return decoder(config, layer, sparse_layers=sparse)


def axk1(config: Config) -> Model:
    layer = latent_attention(config) | routed(config, ROUTING_BIAS, shared=config.size("n_shared_experts", 0))
    layer |= under("mlp", {"post_mlp_layernorm": norm(hidden(config).size)}, "ffn", layers="sparse")
    layer = also_as(layer, {"post_mlp_layernorm": "mlp.post_mlp_layernorm"})
    return decoder(config, layer, sparse_layers=listed_sparse(config))


_STREAM_MIXERS = {
    f"hc_{block}_{part}": f"{block}_hc.{part}" for block in ("attn", "ffn") for part in ("fn", "base", "scale")
}
_V4_SPELLINGS = {
    **_STREAM_MIXERS,
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn.wq_a": "self_attn.q_a_proj",
    "attn.q_norm": "self_attn.q_a_norm",
    "attn.wq_b": "self_attn.q_b_proj",
    "attn.wkv": "self_attn.kv_proj",
    "attn.kv_norm": "self_attn.kv_norm",
    "attn.norm": "self_attn.kv_norm",
    "attn.attn_sink": "self_attn.sinks",
    "attn.wo_a": "self_attn.o_a_proj",
    "attn.wo_b": "self_attn.o_b_proj",
    "attn.indexer.wq_b": "self_attn.compressor.indexer.q_b_proj",
    "attn.indexer.weights_proj": "self_attn.compressor.indexer.scorer.weights_proj",
    **{
        f"attn.{block}.{name}": f"self_attn.{usual_block}.{usual}"
        for block, usual_block in (("compressor", "compressor"), ("indexer.compressor", "compressor.indexer"))
        for name, usual in {"wkv": "kv_proj", "wgate": "gate_proj", "ape": "position_bias", "norm": "kv_norm"}.items()
    },
    "ffn.gate": "mlp.gate",
    "ffn.gate.bias": f"mlp.gate.{ROUTING_BIAS}",
    "ffn.shared_experts.w1": "mlp.shared_experts.gate_proj",
    "ffn.shared_experts.w2": "mlp.shared_experts.down_proj",
    "ffn.shared_experts.w3": "mlp.shared_experts.up_proj",
}
"""DeepSeek's names for transformers'."""
_RATIOS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}


def deepseek_v4(config: Config) -> Model:
    """Layers compress their history at different ratios, and the first ones route by token id, without a bias."""
    published = experts("ffn", gated(config, config.size("moe_intermediate_size"), ("w1", "w3", "w2")))
    streams = {name: replace(norm(), holds=(name,)) for name in _STREAM_MIXERS.values()}
    model = decoder(config, routed(config, shared=1) | published | streams, sparse_layers=range(config.layers))
    ratios = [_RATIOS.get(kind, 0) for kind in config.texts("layer_types")] or config.sizes("compress_ratios")
    hashed = config.texts("mlp_layer_types").count("hash_moe") or config.size("num_hash_layers", 0)

    def block(kind: tuple[int, bool]) -> Modules:
        ratio, by_token = kind
        bias = {} if by_token else choice_bias(f"mlp.gate.{ROUTING_BIAS}")
        return also_as(model.layer | _compressed_attention(config, ratio) | bias, _V4_SPELLINGS)

    joining = {f"hc_head{infix}{part}": norm() for infix in ("_", ".hc_") for part in ("fn", "base", "scale")}
    top = also_as(model.top, {"embed": "embed_tokens", "head": "lm_head"}) | joining
    kinds = [(ratio, layer < hashed) for layer, ratio in enumerate(ratios)]
    return by_layer(replace(model, top=top, tail=("hc_head",)), kinds, block)


def _compressed_attention(config: Config, ratio: int) -> Modules:
    """All heads share one KV head. They are projected out in groups, so a rank holds whole groups."""
    width, latent, head_size = hidden(config), Span(config.size("q_lora_rank")), config.size("head_dim")
    groups = config.size("o_groups")
    heads = Span(groups, config.size("num_attention_heads") // groups, "groups of heads")
    queries, outputs = replace(heads, unit=heads.unit * head_size), replace(heads, unit=config.size("o_lora_rank"))
    modules = {
        "q_a_proj": replicated(width, latent),
        "q_a_norm": norm(latent.size),
        "q_b_proj": column(latent, queries),
        "kv_proj": replicated(width, Span(head_size)),
        "kv_norm": norm(head_size),
        "sinks": channels(heads),
        "o_a_proj": column(Span(queries.unit), outputs),
        "o_b_proj": row(outputs, width),
    }

    def compressor(prefix: str, size: int) -> Modules:
        window = replicated(width, Span(size * (2 if ratio == 4 else 1)))  # at that ratio, windows overlap
        parts = {"kv_proj": window, "gate_proj": window, "position_bias": norm(), "kv_norm": norm(size)}
        return {f"{prefix}.{name}": module for name, module in parts.items()}

    if ratio:
        modules |= compressor("compressor", head_size)
    if ratio == 4:
        count, size = config.size("index_n_heads"), config.size("index_head_dim")
        modules |= compressor("compressor.indexer", size)
        modules["compressor.indexer.q_b_proj"] = replicated(latent, Span(count * size))
        modules["compressor.indexer.scorer.weights_proj"] = replicated(width, Span(count))
    return under("self_attn", modules, "attention")
