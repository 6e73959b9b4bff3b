"""A quantized checkpoint's settings, which each quantizer leaves in a place of its own."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fd_loader.checkpoint.config import Config
from fd_loader.errors import LoaderError
from fd_loader.formats.jsonfile import read_object
from fd_loader.tensor.dtypes import FP8, INT8
from fd_loader.tensor.lazy import LazyTensor, View

_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""With the method that each stands for unless it says otherwise."""
_TENSORS = {"gptq_bits": "bits", "gptq_groupsize": "group_size"}
_SPELLINGS = {"w_bit": "bits", "q_group_size": "group_size"}
_SCALES = ("scale", "weight_scale", "weight_scale_inv")


def with_quantization(config: Config, tensors: Mapping[str, LazyTensor], folder: Path | None = None) -> Config:
    """The config with what it lacks of `quantization_config` filled in, from the quantizers' files or else tensors."""
    own, method = config.quantization.values, config.quantization.text("quant_method")
    if folder and method in ("", "modelopt") and (settings := modelopt_settings(folder)).get("quant_algo"):
        if any(name.endswith("weight_scale") for name in tensors):  # or the file was left over from other weights
            return config.changed(quantization_config={**settings.values, **own, "quant_method": "modelopt"})
    if method not in ("", *_FILES.values()):
        return config
    merged: dict[str, Any] = {}
    for source in (own, *_other_sources(tensors, folder)):
        for key, value in source.items():
            if value is not None:
                merged.setdefault(_SPELLINGS.get(key, key), value)
    return config.changed(quantization_config=merged) if "bits" in merged else config


def restore_fp8(tensors: dict[str, LazyTensor], config: Config) -> None:
    """Paddle saves FP8 as int8. Only the config tells that from real int8, and only the scales from packed FP4."""
    fp8 = {routed: config.stores_fp8(routed) for routed in (False, True)}
    fp8[True] &= config.text("expert_dtype") in ("", "fp8")
    if not any(fp8.values()) or any(tensor.dtype is FP8 for tensor in tensors.values()):  # its writer has the type
        return
    for name, tensor in tensors.items():
        if tensor.dtype is INT8 and name.endswith("weight") and fp8[".experts." in name] and isinstance(tensor, View):
            module = name.rpartition(".")[0]
            scales = [tensors[key] for part in _SCALES if (key := f"{module}.{part}") in tensors]
            if not any(_is_microscale(scale, tensor) for scale in scales):
                tensors[name] = tensor.reinterpret(FP8)


def _is_microscale(scale: LazyTensor, codes: LazyTensor) -> bool:
    """FP4 has a scale for each 16 or 32 values of a row, which are 8 or 16 bytes."""
    same_rows = scale.ndim > 1 and scale.shape[:-1] == codes.shape[:-1]
    per_channel = same_rows and scale.shape[-1] == 1 and scale.dtype.itemsize > 1
    return same_rows and not per_channel and codes.shape[-1] in (8 * scale.shape[-1], 16 * scale.shape[-1])


def modelopt_settings(folder: Path) -> Config:
    path = folder / "hf_quant_config.json"
    return Config.read(path).section("quantization") if path.is_file() else Config()


def _other_sources(tensors: Mapping[str, LazyTensor], folder: Path | None) -> Iterator[dict[str, Any]]:
    for name, method in _FILES.items():
        if folder and os.path.lexists(folder / name):
            values = read_object(folder / name)
            yield {"quant_method": "awq" if "zero_point" in values else method, **values}
    for name, key in _TENSORS.items():
        if tensor := tensors.get(name):
            if tensor.nbytes != tensor.dtype.itemsize:
                raise LoaderError(f"{name} must be one number, and has shape {tensor.shape}")
            yield {"quant_method": "gptq", key: tensor.numpy().item()}
