"""The settings of GPTQ and AWQ checkpoints, which each quantizer leaves in a place of its own."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from fd_loader.checkpoint.config import Config
from fd_loader.errors import LoaderError, listing
from fd_loader.formats.jsonfile import read_object
from fd_loader.tensor.dtypes import FP8, INT8
from fd_loader.tensor.lazy import LazyTensor, View

_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
"""With the method that each stands for unless it says otherwise."""
_TENSORS = {"gptq_bits": "bits", "gptq_groupsize": "group_size"}
_SPELLINGS = {"w_bit": "bits", "q_group_size": "group_size"}
_PACKINGS = {"gptq": ("checkpoint_format", ("gptq", "gptq_v2")), "awq": ("version", ("gemm",))}
"""For each method, the key that names its packing, and the packings that are not in a kernel's own order."""
_SCALES = ("scale", "weight_scale", "weight_scale_inv")
_BITS = (2, 3, 4, 8)


class GroupSettings(NamedTuple):
    method: str
    bits: int
    group_size: int
    """-1 for one group of all inputs."""
    sequential: bool
    """Whether input i is known to be in group i // group_size. Act-order, or silence about it, means it is not."""


def with_quantization(config: Config, tensors: Mapping[str, LazyTensor], folder: Path | None = None) -> Config:
    """The config with what it lacks of `quantization_config` filled in, from the quantizers' files or else tensors."""
    own = config.quantization.values
    if config.quantization.text("quant_method") not in ("", *_PACKINGS):
        return config
    merged: dict[str, Any] = {}
    for source in (own, *_other_sources(tensors, folder)):
        for key, value in source.items():
            if value is not None:
                merged.setdefault(_SPELLINGS.get(key, key), value)
    if "bits" not in merged:
        return config
    return replace(config, values={**config.values, "quantization_config": merged})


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


def group_settings(config: Config) -> GroupSettings:
    """The checked settings of a checkpoint that holds a `qweight`."""
    settings = config.quantization
    method = settings.text("quant_method").lower()
    if not method or None in (settings.get("bits"), settings.get("group_size")):
        raise LoaderError(
            f"packed weights (qweight) need a quant_method, bits and a group_size, and {config.origin} does not give "
            f"them; add a quantization_config to it, or restore {' or '.join(_FILES)}"
        )
    key, known = _PACKINGS.get(method, ("quant_method", ()))
    packing = "marlin" if settings.flag("is_marlin_format") else settings.text(key).lower()
    if packing not in ("", *known):
        raise LoaderError(f"{config.origin}: no rule cuts weights packed as {packing!r}; use GPTQ or AWQ's GEMM form")
    if (bits := settings.size("bits")) not in _BITS:
        raise LoaderError(f"{config.origin}: bits must be one of {listing(_BITS)}, not {bits}")
    group_size = -1 if settings.get("group_size") == -1 else settings.size("group_size")
    return GroupSettings(method, bits, group_size, sequential=not settings.flag("desc_act", default=True))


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
