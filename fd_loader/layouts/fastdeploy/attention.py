"""The attention block: grouped-query or latent, and the scales of an FP8 KV cache."""

from __future__ import annotations

import math

import numpy as np

from fd_loader.checkpoint.kv_scales import FP8_CACHE, FP8_MAX, fastdeploy_module
from fd_loader.errors import LoaderError
from fd_loader.host.memory import Array
from fd_loader.layouts.fastdeploy.parameters import Parameters
from fd_loader.pipeline.filler import Filler
from fd_loader.quantize.methods import from_blocks, is_quantized_as
from fd_loader.tensor.dtypes import FLOAT32
from fd_loader.tensor.lazy import compute, stack


def add_attention(out: Parameters, prefix: str, layer: int) -> None:
    (_add_latent if out.supply.has(layer, "self_attn.kv_b_proj") else _add_grouped)(out, prefix, layer)
    out.add_linear(f"{prefix}.o_proj", layer, "self_attn.o_proj")
    if out.supply.has(layer, "self_attn.sinks"):
        out[f"{prefix}.attn.sinks"] = out.supply.plain(out.supply.take(layer, "self_attn.sinks", dtype=out.dtype))
    if out.quirks.indexer:
        out.add_norm(f"{prefix}.indexer.k_norm", layer, "self_attn.indexer.k_norm", fp32=True)
        for name in ("wq_b", "wk", "weights_proj"):
            out.add_linear(f"{prefix}.indexer.{name}", layer, f"self_attn.indexer.{name}")
    if out.recipe.kv_cache == FP8_CACHE:
        for side in "kv":
            _add_kv_scales(out, f"{prefix}.attn.cache_{side}", layer, side)


def _add_grouped(out: Parameters, prefix: str, layer: int) -> None:
    out.add_linear(f"{prefix}.qkv_proj", layer, "self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    for norm in ("q_norm", "k_norm"):
        if out.supply.has(layer, f"self_attn.{norm}"):
            out.add_norm(f"{prefix}.qk_norm.{norm}", layer, f"self_attn.{norm}")


def _add_latent(out: Parameters, prefix: str, layer: int) -> None:
    out.add_linear(f"{prefix}.qkv_a_proj_with_mqa", layer, "self_attn.q_a_proj", "self_attn.kv_a_proj_with_mqa")
    out.add_linear(f"{prefix}.q_b_proj", layer, "self_attn.q_b_proj")
    weight = out.add_linear(f"{prefix}.kv_b_proj", layer, "self_attn.kv_b_proj")
    if is_quantized_as(weight.parts, "block_wise_fp8"):
        kv_b = from_blocks(weight.parts["weight"], weight.parts["weight_scale_inv"], out.dtype)
    else:
        kv_b = out.supply.plain(weight)
    for norm in ("q_a_layernorm", "kv_a_layernorm"):
        out.add_norm(f"{prefix}.{norm}", layer, f"self_attn.{norm}")

    # Decoding multiplies by each head's key half and value half of the unquantized `[heads * (key + value), rank]`.
    key, value = (out.share.config.size(name) for name in ("qk_nope_head_dim", "v_head_dim"))
    heads = stack(kv_b.narrow(0, start, start + key + value) for start in range(0, kv_b.shape[0], key + value))
    out[f"{prefix}.kv_b_proj_bmm.k_b_proj_weight"] = heads.narrow(1, 0, key)
    out[f"{prefix}.kv_b_proj_bmm.v_b_proj_weight"] = heads.narrow(1, key, key + value).transpose()


def _add_kv_scales(out: Parameters, name: str, layer: int, side: str) -> None:
    """The parameters have a place for every KV head, and the kernels index them by the rank's own."""
    config, dtype = out.share.index.config, out.dtype
    stored = out.supply.take(layer, fastdeploy_module(side), dtype=None)
    magnitudes = out.supply.only(stored, "activation_scale")["activation_scale"].astype(dtype)
    shape = (config.size("num_key_value_heads", config.size("num_attention_heads")),)
    if math.prod(magnitudes.shape) > max(1, shape[0] // out.share.placement.tp_size):
        raise LoaderError(f"{name}: cannot produce KV-cache scales for each channel, only for each head")

    def run(filler: Filler, scale: Array, out_scale: Array) -> None:
        scale[:] = FP8_MAX / np.resize(filler.fetch(magnitudes), shape).astype(FLOAT32)
        out_scale[:] = 1 / scale.astype(FLOAT32)

    out[f"{name}_scale"], out[f"{name}_out_scale"] = compute(run, [magnitudes], [(shape, dtype)] * 2)
