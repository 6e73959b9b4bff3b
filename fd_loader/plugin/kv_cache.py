"""KV-cache scales in the shapes that CUDA's attention kernels read."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from fd_loader.checkpoint.kv_scales import FASTDEPLOY_NAME
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError
from fd_loader.families.modules import Span
from fd_loader.host.memory import Array
from fd_loader.loading.paddle_tensors import redeclare
from fd_loader.pipeline.filler import Filler
from fd_loader.placement import Placement
from fd_loader.plugin.settings import on_cuda, setting
from fd_loader.tensor.lazy import LazyTensor, compute


def with_live_kv_cache(checkpoint: Checkpoint, fd_config: Any) -> Checkpoint:
    """A server's flags can ask for a type of KV cache of which `config.json` knows nothing."""
    kind = setting(fd_config, "quant_config.kv_cache_quant_type")
    return checkpoint.with_kv_cache(kind) if kind else checkpoint


def own_heads_first(tensors: Mapping[str, LazyTensor], fd_config: Any, placement: Placement) -> dict[str, LazyTensor]:
    """The scales among `tensors`, whole or cut, in a form that every kernel for their type of cache reads rightly.

    The kernels index them by the rank's own heads. Those for int4 want a value for each channel, and those for FP8 one
    for each head. Those for int8 go by the length, but some know only heads, so a head's value is never repeated.
    """
    kind = setting(fd_config, "quant_config.kv_cache_quant_type", "block_wise")
    if "block_wise" in kind or not on_cuda():
        return {}
    heads, head_size = fd_config.model_config.num_key_value_heads, fd_config.model_config.head_dim
    own = Span(heads, surplus="repeat", noun="KV heads").share(placement.tp_size, placement.tp_rank)
    widths = (1,) if "float8" in kind else (1, head_size)
    scales = {}
    for name in filter(FASTDEPLOY_NAME.fullmatch, tensors):
        places = np.arange(count := math.prod(tensors[name].shape))
        if count in (heads * width for width in widths):
            places = places.reshape(heads, -1)[own.start : own.stop].reshape(-1)
        elif count == 1:
            places = np.resize(places, len(own))
        elif count not in (len(own) * width for width in widths):
            each = f"each of its {heads} heads{'' if len(widths) == 1 else f' or of their {head_size} channels'}"
            raise LoaderError(f"{name} has {count} values, and a KV cache of {kind} takes one, or one for {each}")
        if "int4" in kind:
            places = np.repeat(places, len(own) * head_size // places.size)
        elif "float8" in kind and not setting(fd_config, "quant_config.is_channel_wise"):
            places = np.resize(places, heads)  # as attention declares them, and as a CPU builds them
        scales[name] = _gathered(tensors[name], places)
    return scales


def _gathered(tensor: LazyTensor, places: Array) -> LazyTensor:
    """Lazy, so that the cache sees these bytes being read, and notices when they change."""

    def run(filler: Filler, out: Array) -> None:
        out[...] = filler.fetch(tensor).reshape(-1)[places]

    return compute(run, [tensor], [(places.shape, tensor.dtype)])[0]


def as_parameters(tensors: Mapping[str, LazyTensor], model: Any) -> dict[str, LazyTensor]:
    """Scales under their parameters' names, which every v1 model accepts. Only ERNIE maps the stored names."""
    parameters = scale_parameters(model)

    def renamed(name: str) -> str:
        if not parameters or not (found := FASTDEPLOY_NAME.fullmatch(name)):
            return name
        ending = f".{found[1]}.attn.cache_{found[2]}_{'scale' if found[3] == 'scale' else 'zp'}"
        return next((parameter for parameter in parameters if parameter.endswith(ending)), name)

    return {renamed(name): tensor for name, tensor in tensors.items()}


def scale_parameters(model: Any) -> dict[str, Any]:
    return {name: parameter for name, parameter in model.named_parameters() if ".attn.cache_" in name}


def declare_scales(model: Any, tensors: Mapping[str, LazyTensor]) -> None:
    """Make attention's parameters ready for the scales among `tensors`, in the form that `own_heads_first` gave."""
    if not on_cuda() or not (parameters := scale_parameters(model)):
        return
    tensors, layers = as_parameters(tensors, model), dict(model.named_sublayers())
    for name, parameter in parameters.items():
        if name in tensors:
            _check_channels(name, tensors[name], layers[name.rpartition(".")[0]])
        source = tensors.get(name.replace("_out_scale", "_scale"))
        if source is not None and list(source.shape) != parameter.shape:
            redeclare(name, parameter, source.shape)
        if name.endswith("_zp") and hasattr(parameter, "weight_loader"):
            del parameter.weight_loader  # attention's own would invert a zero point as if it were a scale


def _check_channels(name: str, scales: LazyTensor, attention: Any) -> None:
    """Refuse int8 scales by channel where a kernel would write each head with one of the first head's values."""
    if setting(attention, "cache_quant_type_str") != "cache_int8" or math.prod(scales.shape) <= attention.kv_num_heads:
        return
    backend = os.environ.get("FD_ATTENTION_BACKEND")
    by_head = {
        "this model's neox-style rotary embedding": attention.use_neox_rotary_style,
        "speculative decoding": setting(attention, "fd_config.speculative_config.method"),
        f"FD_ATTENTION_BACKEND={backend}": backend in ("FLASH_ATTN", "FLASH_MASK_ATTN"),
    }
    cause = next((cause for cause, is_used in by_head.items() if is_used), None)
    if cause and np.unique(scales.numpy()).size > 1:
        raise LoaderError(
            f"{name} has a value for each channel, and the kernel that writes an int8 KV cache under {cause} "
            "takes one for each head; store the scales by head, or use another type of cache"
        )
