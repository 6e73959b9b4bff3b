"""KV-cache scales: every spelling of one, and the file that holds those of an FP8 cache.

| Writer | Name within a layer | Value |
| --- | --- | --- |
| FastDeploy | `self_attn.cachek_matmul.activation_scale` | The largest magnitude |
| vLLM's quantizers | `self_attn.k_scale`, also under `attn` or `k_proj`; `kv_scale` for both | That, divided by 448 |
| Quark | `self_attn.k_proj.output_scale` | The same |
"""

from __future__ import annotations

import json
import os
import re
from pathlib import Path

import numpy as np

from fd_loader.checkpoint.config import Config
from fd_loader.errors import LoaderError, logger
from fd_loader.formats.jsonfile import read_object
from fd_loader.tensor.lazy import LazyTensor, from_array

FILE_NAME = "kv_cache_scale.json"
FP8_CACHE = "float8_e4m3fn"
"""The `kv_cache_quant_type` that the file is for."""

PARTS = frozenset({"k_scale", "v_scale"})
"""Scales that are stored among the tensors of `k_proj` and `v_proj`, and say nothing of those matrices."""

FASTDEPLOY_NAME = re.compile(
    r"(?:.*\.)?((?:layers|mtp_block)\.[0-9]+\.self_attn)\.cache([kv])_matmul\.activation_(scale|zero_point)"
)
"""Under any prefix. The groups are the attention block, the side, and the part."""

ENDINGS = (
    "_matmul.activation_scale",
    "_matmul.activation_zero_point",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    "_proj.output_scale",
)

_SIDES = re.compile(
    r"self_attn\.(?:cache([kv])_matmul\.activation_(?:scale|zero_point)|(?:\w+\.)?(k|v|kv)_scale)"
    r"|(?:\w+\.)+([kv])_proj\.(?:output|[kv])_scale"
)
_OF_ATTENTION = re.compile(r"self_attn\.(?:attn\.)?(?:[qkv]|kv|prob)_(?:scale|zero_point)$")
log = logger(__name__)

FP8_MAX = np.float32(448)
_LARGEST = float(np.finfo(np.float32).max / FP8_MAX)
_SMALLEST = float(np.finfo(np.float32).tiny)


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
    """For a name within a layer: "k", "v" or "kv" if it is a scale or zero point, and otherwise nothing."""
    found = _SIDES.fullmatch(name)
    return next(filter(None, found.groups())) if found else ""


def find_scales(*folders: Path) -> Path | None:
    return next((folder / FILE_NAME for folder in folders if os.path.lexists(folder / FILE_NAME)), None)


def scale_files(config: Config, *folders: Path) -> list[Path]:
    """Those of the folders, in order, unless the KV cache is of another type than FP8."""
    paths = list(filter(None, map(find_scales, dict.fromkeys(folders))))
    if paths and config.kv_cache_type not in ("", FP8_CACHE):
        log.warning("%s is for an FP8 KV cache, and is not used for one of type %s", paths[0], config.kv_cache_type)
        return []
    return paths


def read_scales(path: Path, *, any_names: bool = False) -> dict[str, LazyTensor]:
    """What attention expects, in float32. The file holds each largest magnitude divided by FP8's largest value."""
    scales = {}
    for name, value in read_object(path).items():
        if not any_names and not (FASTDEPLOY_NAME.fullmatch(name) and name.endswith("scale")):
            raise LoaderError(f"{path}: {name} is not of the form layers.<n>.{fastdeploy_scale('k')}")
        numbers = value if isinstance(value, list) else [value]
        if not numbers or not all(type(n) in (int, float) and _SMALLEST <= n <= _LARGEST for n in numbers):
            raise LoaderError(f"{path}: {name} must be a positive, finite number or a list of them, not {value!r:.80}")
        scales[name] = from_array(np.asarray(np.array(value, np.float32) * FP8_MAX))
    first: dict[str, object] = {}
    for name, value in json.loads(path.read_bytes(), object_pairs_hook=list):  # parsers keep only a key's last value
        if first.setdefault(name, value) != value:
            raise LoaderError(f"{path} has {name} twice, with different values; remove one")
    return scales
