"""Every spelling of a KV-cache scale.

| Writer | Name within a layer | Value |
| --- | --- | --- |
| FastDeploy | `self_attn.cachek_matmul.activation_scale` | The largest magnitude |
| vLLM's quantizers | `self_attn.k_scale`, also under `attn` or `k_proj`; `kv_scale` for both | That, divided by 448 |
| Quark | `self_attn.k_proj.output_scale` | The same |
"""

from __future__ import annotations

import re

FILE_NAME = "kv_cache_scale.json"
FP8_CACHE = "float8_e4m3fn"
"""The `kv_cache_quant_type` that the file is for."""

PARTS = frozenset({"k_scale", "v_scale"})
"""Scales that are stored among the tensors of `k_proj` and `v_proj`, and say nothing of those matrices."""

FASTDEPLOY_NAME = re.compile(
    r"(?:.*\.)?((?:layers|mtp_block)\.[0-9]+\.self_attn)\.cache([kv])_matmul\.activation_(scale|zero_point)"
)
"""Under any prefix. The groups are the attention block, the side, and the part."""

ENDINGS = ("_matmul.activation_scale", ".k_scale", ".v_scale", ".kv_scale", "_proj.output_scale")

_SIDES = re.compile(
    r"self_attn\.(?:cache([kv])_matmul\.activation_scale|(?:\w+\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)"
)
_OF_ATTENTION = re.compile(r"self_attn\.(?:attn\.)?(?:[qkv]|kv|prob)_(?:scale|zero_point)$")


def fastdeploy_module(side: str) -> str:
    return f"self_attn.cache{side}_matmul"


def fastdeploy_scale(side: str) -> str:
    return f"{fastdeploy_module(side)}.activation_scale"


FASTDEPLOY_MODULES = tuple(map(fastdeploy_module, "kv"))
FASTDEPLOY_SCALES = tuple(map(fastdeploy_scale, "kv"))


def attention_parts(side: str) -> list[str]:
    """What vLLM's quantizers may store directly in the attention block for `q`, `k` or `v`."""
    return [f"self_attn.{within}{side}_{part}" for within in ("", "attn.") for part in ("scale", "zero_point")]


def is_attention_part(name: str) -> bool:
    return bool(_OF_ATTENTION.search(name))


def sides_of(name: str) -> str:
    """For a name within a layer: "k", "v" or "kv" if it is a scale in any spelling, and otherwise nothing."""
    found = _SIDES.fullmatch(name)
    return next(filter(None, found.groups())) if found else ""
