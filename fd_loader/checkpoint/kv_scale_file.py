"""`kv_cache_scale.json`: the scales of an FP8 KV cache, one number or one for each KV head."""

from __future__ import annotations

import json
import logging
import os
from pathlib import Path

import numpy as np

from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.kv_scale_names import FASTDEPLOY_NAME, FILE_NAME, FP8_CACHE, fastdeploy_scale
from fd_loader.errors import LoaderError
from fd_loader.formats.jsonfile import read_object
from fd_loader.tensor.lazy import LazyTensor, from_array

log = logging.getLogger(__name__)

FP8_MAX = np.float32(448)
_LARGEST = float(np.finfo(np.float32).max / FP8_MAX)
_SMALLEST = float(np.finfo(np.float32).tiny)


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
