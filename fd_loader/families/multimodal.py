"""Families that put a vision tower before a decoder which also exists alone."""

from __future__ import annotations

from dataclasses import replace

from fd_loader.checkpoint.config import Config
from fd_loader.families import hybrids, models, sparse, vision
from fd_loader.families.blocks import WHOLE, Model, column, head_spans, hidden, row, under, with_whole_towers
from fd_loader.families.modules import Span


def glm4v_moe(config: Config) -> Model:
    return with_whole_towers(sparse.glm4v_text(config), "visual")


def kimi_k25(config: Config) -> Model:
    return with_whole_towers(models.deepseek_v3(config), "vision_tower", "mm_projector")


def step3p7(config: Config) -> Model:
    return with_whole_towers(hybrids.step3p5(config), "vision_model", "vit_large_projector", "multi_modal_projector")


def qwen3_5(config: Config) -> Model:
    """It has Qwen3-VL's tower."""
    other = vision.qwen3_vl(config)
    return replace(hybrids.qwen3_next(config), top=other.top, towers=other.towers, tower_parts=other.tower_parts)


def llama4(config: Config) -> Model:
    text, sizes = sparse.llama4(config), config.section("vision_config")
    width, (heads, _) = hidden(sizes), head_spans(sizes)
    keys = ("intermediate_size", "projector_input_dim", "projector_output_dim", "vision_output_dim")
    inner, adapted, projected, seen = (Span(sizes.size(key), noun="vision features") for key in keys)
    patch = Span(sizes.size("num_channels", 3) * sizes.size("patch_size") ** 2)
    block = {f"self_attn.{side}_proj": column(width, heads) for side in "qkv"} | {"self_attn.o_proj": row(heads, width)}
    block |= {"mlp.fc1": column(width, inner), "mlp.fc2": row(inner, width)}
    block |= dict.fromkeys(["input_layernorm", "post_attention_layernorm"], WHOLE)
    tower = under("model.layers.*", block) | {
        "patch_embedding.linear": column(patch, width),
        "vision_adapter.mlp.fc1": column(inner, adapted),
        "vision_adapter.mlp.fc2": row(projected, projected),
        **dict.fromkeys(["class_embedding", "positional_embedding_vlm", "layernorm_pre", "layernorm_post"], WHOLE),
    }
    top = text.top | under("vision_model", tower) | {"multi_modal_projector.linear_1": column(seen, hidden(config))}
    return replace(text, top=top, towers=("vision_model", "multi_modal_projector"))
