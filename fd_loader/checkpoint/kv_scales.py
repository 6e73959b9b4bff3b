"""`kv_cache_scale.json`: the scales of an FP8 KV cache, one number or one for each KV head."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

from fd_loader.errors import LoaderError
from fd_loader.formats.jsonfile import read_object
from fd_loader.tensor.lazy import LazyTensor, from_array

FILE_NAME = "kv_cache_scale.json"
SCALE_NAME = re.compile(r"(?:.*\.)?(?:layers|mtp_block)\.[0-9]+\.self_attn\.cache([kv])_matmul\.activation_scale")

FP8_MAX = np.float32(448)
_LARGEST = float(np.finfo(np.float32).max / FP8_MAX)
_SMALLEST = float(np.finfo(np.float32).tiny)


def find_scales(*folders: Path) -> Path | None:
    return next((folder / FILE_NAME for folder in folders if os.path.lexists(folder / FILE_NAME)), None)


def read_scales(path: Path, *, any_names: bool = False) -> dict[str, LazyTensor]:
    """What attention expects, in float32. The file holds each largest magnitude divided by FP8's largest value."""
    scales = {}
    for name, value in read_object(path).items():
        if not any_names and not SCALE_NAME.fullmatch(name):
            raise LoaderError(f"{path}: {name} is not of the form layers.<n>.self_attn.cachek_matmul.activation_scale")
        numbers = value if isinstance(value, list) else [value]
        if not numbers or not all(type(n) in (int, float) and _SMALLEST <= n <= _LARGEST for n in numbers):
            raise LoaderError(f"{path}: {name} must be a positive, finite number or a list of them, not {value!r:.80}")
        scales[name] = from_array(np.asarray(np.array(value, np.float32) * FP8_MAX))
    return scales
