"""Which KV-cache scales a rank takes from their own file, and the checks that they pass wherever they are stored."""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np

from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.kv_scales import FILE_NAME, FP8_MAX, find_scales, read_scales
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError
from fd_loader.formats.jsonfile import read_object
from fd_loader.io.memory import Array
from fd_loader.planning.survey import KV_SCALE_KEYS, Section, Survey
from fd_loader.sharding.placement import Placement
from fd_loader.sharding.weights import Weight
from fd_loader.tensor.eager import read
from fd_loader.tensor.lazy import LazyTensor

log = logging.getLogger(__name__)

_FP8_CACHE = "float8_e4m3fn"
_STATIC_CACHES = (_FP8_CACHE, "float8_e4m3fn_zp", "int8", "int8_zp", "int4_zp")
_ENDINGS = ("_matmul.activation_scale", ".k_scale", ".v_scale", ".kv_scale", "_proj.output_scale")
_SCALE = re.compile(
    r"self_attn\.(?:cache([kv])_matmul\.activation_scale|(?:\w+\.)?(k|v|kv)_scale|([kv])_proj\.output_scale)"
)
"""Every spelling within a layer. The group that matches is the side: k, v or both."""
_BARE_PART = re.compile(r"self_attn\.(?:attn\.)?(?:[qkv]|kv|prob)_(?:scale|zero_point)$")


def scales_from_file(config: Config, *folders: Path) -> dict[str, LazyTensor]:
    """The scales in the first folder that has a file of them, unless the cache is of another type than FP8."""
    path = find_scales(*folders)
    if path and (cache_type := _cache_type(config)) not in ("", _FP8_CACHE):
        log.warning("%s is for an FP8 KV cache, and is not used for one of type %s", path, cache_type)
        return {}
    return read_scales(path) if path else {}


def check_scales(survey: Survey, section: Section, checkpoint: Checkpoint, placement: Placement) -> None:
    """The scales of the main model or the draft are sound, their copies agree, and no layer that needs them lacks one.

    This reads them, which is a few bytes for each layer.
    """
    rank = checkpoint.rank(placement.tp_size, placement.tp_rank)
    stored = [(name, tensor) for name, tensor in rank.tensors.items() if name.endswith(_ENDINGS)]
    if _cache_type(survey.config) in ("", _FP8_CACHE):
        for path in filter(None, map(find_scales, dict.fromkeys([rank.folder, checkpoint.folder]))):
            stored += read_scales(path).items()
    found = [(name, tensor, survey.place(name)) for name, tensor in stored]
    found = [each for each in found if each[2][0] is section and _SCALE.fullmatch(each[2][2])]
    copies: defaultdict[tuple[int | None, str], list[_Copy]] = defaultdict(list)
    for (name, _, (_, layer, rest)), array in zip(found, read([tensor for _, tensor, _ in found]), strict=True):
        copy = _Copy(name, array)
        for side in _sides(rest):
            for other in copies[layer, side]:
                _compare(other, copy, placement)
            copies[layer, side].append(copy)

    for_fastdeploy = _cache_type(survey.config) in _STATIC_CACHES
    if not (copies or for_fastdeploy or _declares_scales(survey.config, checkpoint.folder)):
        return
    attending = {
        w.layer for w in section.weights if w.layer is not None and w.key.startswith("self_attn") and not is_scale(w)
    }
    for layer, side in product(sorted(attending), "kv"):
        if not any(copy.is_magnitude or not for_fastdeploy for copy in copies[layer, side]):
            spelling = (
                f"cache{side}_matmul.activation_scale"
                if for_fastdeploy or find_scales(rank.folder, checkpoint.folder)
                else f"{side}_scale"
            )
            raise LoaderError(
                f"the quantized KV cache has no {side.upper()} scale for layer {layer}: neither {FILE_NAME} nor the "
                f"shards in {rank.folder} hold its {spelling}"
            )


def is_scale(weight: Weight) -> bool:
    """Whether it has nothing but the KV cache's scales and zero points."""
    return weight.key.startswith(KV_SCALE_KEYS) or all(_BARE_PART.search(name) for name in weight.named())


class _Copy:
    """One stored scale, known to be positive and finite."""

    def __init__(self, name: str, array: Array) -> None:
        self.name = name
        self.is_magnitude = name.endswith("activation_scale")
        """FastDeploy's spelling holds the largest magnitude. The others hold that divided by FP8's largest value."""
        self.values = array.astype(np.float64).reshape(-1) * (1 if self.is_magnitude else FP8_MAX)
        self.rounding = 2.0**-22 if array.itemsize >= 4 else 2.0**-7
        if not array.size or not (np.isfinite(self.values) & (self.values > 0)).all():
            raise LoaderError(f"{name} must hold positive, finite numbers, not {array.tolist()!r:.80}")


def _compare(first: _Copy, second: _Copy, placement: Placement) -> None:
    short, long = sorted((first.values, second.values), key=len)
    if placement.tp_size > 1 and len(short) < len(long) and len(long) % len(short) == 0:
        # One is from a rank's folder, and holds only that rank's heads.
        shares = long.reshape(-1, len(short))
        long = shares[placement.tp_rank * len(shares) // placement.tp_size]
    if len(short) not in (1, len(long)) or not np.allclose(short, long, max(first.rounding, second.rounding), 0):
        names = first.name if first.name == second.name else f"{first.name} and {second.name}"
        raise LoaderError(f"two copies of a KV-cache scale differ, {names}; remove one from the shards or {FILE_NAME}")


def _sides(rest: str) -> str:
    found = _SCALE.fullmatch(rest)
    assert found
    return next(filter(None, found.groups()))


def _declares_scales(config: Config, folder: Path) -> bool:
    """As compressed-tensors, ModelOpt and Quark ask for them. ModelOpt may do so in a file of its own."""
    settings = config.quantization
    scheme, export = settings.get("kv_cache_scheme"), settings.get("export")
    static = scheme and not (isinstance(scheme, dict) and scheme.get("dynamic"))
    modelopt = [settings]
    if (path := folder / "hf_quant_config.json").is_file():
        modelopt.append(Config(read_object(path), str(path)).section("quantization"))
    algorithm = any(str(each.get("kv_cache_quant_algo")).lower() != "none" for each in modelopt)
    return bool(static or algorithm or (isinstance(export, dict) and export.get("kv_cache_group")))


def _cache_type(config: Config) -> str:
    return config.quantization.text("kv_cache_quant_type")
