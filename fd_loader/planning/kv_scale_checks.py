"""The checks that KV-cache scales pass, wherever they are stored."""

from __future__ import annotations

from collections import defaultdict
from itertools import product

import numpy as np

from fd_loader.checkpoint.kv_scales import FASTDEPLOY_SCALES, FILE_NAME, FP8_CACHE, FP8_MAX, fastdeploy_scale, sides_of
from fd_loader.checkpoint.rank_inputs import RankInputs
from fd_loader.errors import LoaderError
from fd_loader.host.memory import Array
from fd_loader.placement import Placement
from fd_loader.planning.model_index import ModelIndex, Submodel

_STATIC_CACHES = (FP8_CACHE, "float8_e4m3fn_zp", "int8", "int8_zp", "int4_zp")


def check_scales(inputs: RankInputs, index: ModelIndex, submodel: Submodel) -> None:
    """The scales of the main model or the draft are sound, their copies agree, and no layer lacks one that it needs."""
    copies: defaultdict[tuple[int | None, str, bool], list[_Copy]] = defaultdict(list)
    for name, array in inputs.scale_values:
        owner, layer, rest = index.place(name)
        for side in sides_of(rest) if owner is submodel else "":
            copy = _Copy(name, array)
            for other in (alike := copies[layer, side, copy.is_zero_point]):
                _compare(other, copy, inputs.placement)
            alike.append(copy)

    cache_type = index.config.kv_cache_type
    for_fastdeploy = cache_type in _STATIC_CACHES
    if not (copies or for_fastdeploy or _asks_for_scales(inputs)):
        return
    attention = (
        w
        for w in submodel.weights
        if (w.key.startswith("self_attn") or w.key.endswith(".k_proj")) and not w.is_kv_scale
    )
    for layer, side in product(sorted({weight.layer for weight in attention if weight.layer is not None}), "kv"):
        spelling = fastdeploy_scale(side) if for_fastdeploy or inputs.file_scales else f"{side}_scale"
        if not any(copy.is_magnitude or not for_fastdeploy for copy in copies[layer, side, False]):
            absent = "scale"
        elif cache_type.endswith("_zp") and not copies[layer, side, True]:
            absent, spelling = "zero point", spelling.replace("scale", "zero_point")
        else:
            continue
        raise LoaderError(
            f"the quantized KV cache has no {side.upper()} {absent} for layer {layer}: neither {FILE_NAME} nor the "
            f"shards in {inputs.checkpoint.folder} hold its {spelling}"
        )


class _Copy:
    """One stored scale, known to be positive and finite, or a finite zero point."""

    def __init__(self, name: str, array: Array) -> None:
        self.name = name
        self.is_magnitude = name.endswith(FASTDEPLOY_SCALES)
        self.is_zero_point = name.endswith("zero_point")
        self.values = array.astype(np.float64).reshape(-1) * (1 if self.is_magnitude else FP8_MAX)
        self.rounding = 2.0**-22 if array.itemsize >= 4 else 2.0**-7
        if not array.size or not (np.isfinite(self.values) & ((self.values > 0) | self.is_zero_point)).all():
            wanted = "finite" if self.is_zero_point else "positive, finite"
            raise LoaderError(f"{name} must hold {wanted} numbers, not {array.tolist()!r:.80}")


def _compare(first: _Copy, second: _Copy, placement: Placement) -> None:
    short, long = sorted((first.values, second.values), key=len)
    if placement.tp_size > 1 and len(short) < len(long) and len(long) % len(short) == 0:
        # One is from a rank's folder, and holds only that rank's heads.
        shares = long.reshape(-1, len(short))
        long = shares[placement.tp_rank * len(shares) // placement.tp_size]
    if len(short) not in (1, len(long)) or not np.allclose(short, long, max(first.rounding, second.rounding), 0):
        names = first.name if first.name == second.name else f"{first.name} and {second.name}"
        raise LoaderError(f"two copies of a KV-cache scale differ, {names}; remove one from the shards or {FILE_NAME}")


def _asks_for_scales(inputs: RankInputs) -> bool:
    """In the words of compressed-tensors, ModelOpt or Quark."""
    settings = inputs.checkpoint.config.quantization
    scheme, export = settings.get("kv_cache_scheme"), settings.get("export")
    static = scheme and not (isinstance(scheme, dict) and scheme.get("dynamic"))
    algorithm = any(str(each.get("kv_cache_quant_algo")).lower() != "none" for each in (settings, inputs.modelopt))
    return bool(static or algorithm or (isinstance(export, dict) and export.get("kv_cache_group")))
