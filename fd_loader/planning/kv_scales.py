"""Which KV-cache scales a rank takes from their own file, and whether every layer then has its pair."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.kv_scales import FILE_NAME, SCALE_NAME, find_scales, read_scales
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError
from fd_loader.planning.cutter import Cutter, distinct
from fd_loader.planning.survey import KV_SCALE_KEYS
from fd_loader.sharding.weights import Weight
from fd_loader.tensor.lazy import LazyTensor

log = logging.getLogger(__name__)

_FP8_CACHE = "float8_e4m3fn"


def scales_from_file(config: Config, *folders: Path) -> dict[str, LazyTensor]:
    """The scales in the first folder that has a file of them, unless the cache is of another type than FP8."""
    path = find_scales(*folders)
    if path is None:
        return {}
    if (cache_type := _cache_type(config)) not in ("", _FP8_CACHE):
        log.warning("%s is for an FP8 KV cache, and is not used for one of type %s", path, cache_type)
        return {}
    return read_scales(path)


def check_scales(
    checkpoint: Checkpoint, weights: Iterable[Weight], layers: Iterable[int], from_file: Collection[str]
) -> None:
    """Once any layer has scales from the file, or the cache is FP8, every layer needs one for K and one for V."""
    names = {
        name: (weight.layer, found[1])
        for weight in filter(is_scale, weights)
        for name in map(weight.tensor_name, weight.parts)
        if (found := SCALE_NAME.fullmatch(name))
    }
    if _cache_type(checkpoint.config) != _FP8_CACHE and names.keys().isdisjoint(from_file):
        return
    present = set(names.values())
    for layer in layers:
        for side in "kv":
            if (layer, side) not in present:
                raise LoaderError(
                    f"the FP8 KV cache has no {side.upper()} scale for layer {layer}: neither {FILE_NAME} nor the "
                    f"shards in {checkpoint.folder} hold its cache{side}_matmul.activation_scale"
                )


def check_heads(cutter: Cutter, weights: Iterable[Weight]) -> None:
    """Refuse a list of the wrong length on ranks that do not cut it too: attention would index it unchecked."""
    for weight in distinct(filter(is_scale, weights)):
        if weight.module and cutter.is_whole(weight):
            cutter.axes(weight)


def is_scale(weight: Weight) -> bool:
    return weight.key.startswith(KV_SCALE_KEYS)


def _cache_type(config: Config) -> str:
    return config.quantization.text("kv_cache_quant_type")
