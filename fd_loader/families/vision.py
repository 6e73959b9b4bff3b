"""Families in which a vision tower feeds the decoder."""

from __future__ import annotations

from dataclasses import replace

from fd_loader.checkpoint.config import Config
from fd_loader.families import models
from fd_loader.families.blocks import WHOLE, Model, Modules, column, gated, hidden, replicated, row, under
from fd_loader.families.modules import Span


def qwen2_5_vl(config: Config) -> Model:
    return _with_qwen_tower(models.qwen2(config), config)


def qwen3_vl(config: Config) -> Model:
    return _with_qwen_tower(models.qwen3(config), config)


def qwen3_vl_moe(config: Config) -> Model:
    return _with_qwen_tower(models.qwen3_moe(config), config)


def _with_qwen_tower(text: Model, config: Config) -> Model:
    """Qwen2.5-VL's has gated MLPs and one whole merger. Qwen3-VL's has plain MLPs, and several mergers that are cut."""
    vision = config.section("vision_config")
    if not all(map(vision.get, ("hidden_size", "intermediate_size"))):
        return replace(text, towers=("visual",))
    width, inner = hidden(vision), Span(vision.size("intermediate_size"), noun="vision features")
    heads = Span(count := vision.size("num_heads", 16), width.size // count, "vision heads")
    merged = Span(width.size * vision.size("spatial_merge_size", 2) ** 2, noun="merged vision features")
    out = Span(vision.size("out_hidden_size", config.size("hidden_size")))
    block = {"attn.qkv": column(width, heads, heads, heads), "attn.proj": row(heads, width)}
    block |= {"norm1": WHOLE, "norm2": WHOLE} | under(
        "mlp", gated(vision, inner.size) | _plain_mlp(width, inner, width)
    )
    merger = _plain_mlp(merged, merged, out) | {"norm": WHOLE, "ln_q": WHOLE}
    merger |= {"mlp.0": replicated(merged, merged), "mlp.2": replicated(merged, out)}
    tower = under("blocks.*", block) | under("merger", merger) | under("deepstack_merger_list.*", merger)
    tower |= {"patch_embed.proj": WHOLE, "pos_embed": WHOLE}
    parts = tuple(f"visual.{part}." for part in ("patch_embed", "blocks.0", "merger"))
    return replace(
        text, top=text.top | under("visual", tower), towers=("visual",), tower_parts=text.tower_parts or parts
    )


def _plain_mlp(inputs: Span, inner: Span, outputs: Span) -> Modules:
    return {"linear_fc1": column(inputs, inner), "linear_fc2": row(inner, outputs)}


def paddleocr_vl(config: Config) -> Model:
    """ERNIE's dense decoder behind SigLIP's tower and a projector, which are whole on every rank."""
    text = models.ernie(config)
    mlp = dict.fromkeys(["mlp.fc1", "mlp.fc2"], replicated())
    block = mlp | {f"self_attn.{name}_proj": replicated() for name in ("q", "k", "v", "out")}
    block |= dict.fromkeys(["layer_norm1", "layer_norm2"], WHOLE)
    tables = dict.fromkeys(["patch_embedding", "position_embedding", "packing_position_embedding"], WHOLE)
    pooling = mlp | dict.fromkeys(["probe", "layernorm", "attention", "attention.out_proj"], WHOLE)
    tower = under("encoder.layers.*", block) | under("embeddings", tables) | under("head", pooling)
    projector = {"pre_norm": WHOLE, "linear_1": replicated(), "linear_2": replicated()}
    top = under("vision_model", tower | {"post_layernorm": WHOLE}) | under("mlp_AR", projector)
    top |= under("projector", projector)  # as transformers saves it
    return replace(text, top=text.top | top, towers=("visual", "mlp_AR", "projector"))
