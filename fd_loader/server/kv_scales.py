"""KV-cache scales as CUDA's attention wants them."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fd_loader.server.settings import on_cuda, setting
from fd_loader.sharding.modules import Span
from fd_loader.sharding.placement import Placement
from fd_loader.tensor.lazy import LazyTensor, from_array

_NAME = re.compile(
    r"(?:.*\.)?((?:layers|mtp_block)\.[0-9]+\.self_attn)\.cache([kv])_matmul\.activation_(scale|zero_point)"
)


def own_heads_first(tensors: Mapping[str, LazyTensor], fd_config: Any, placement: Placement) -> dict[str, LazyTensor]:
    """The scales among `tensors`, whole or cut, in the shape that attention declares.

    That has a place for every KV head of the model, but the kernels index it by the rank's own heads. Channel-wise
    scales, which int8 always has, are declared for the rank's heads alone.
    """
    kind = setting(fd_config, "quant_config.kv_cache_quant_type", "block_wise")
    if "block_wise" in kind or not on_cuda():
        return {}
    heads, head_size = fd_config.model_config.num_key_value_heads, fd_config.model_config.head_dim
    own = Span(heads, surplus="repeat", noun="KV heads").share(placement.tp_size, placement.tp_rank)
    channel_wise = kind == "int8" or setting(fd_config, "quant_config.is_channel_wise")
    scales = {}
    for name in filter(_NAME.fullmatch, tensors):
        values = tensors[name].numpy().reshape(-1)
        if values.size in (heads, heads * head_size):
            values = values.reshape(heads, -1)[own.start : own.stop].reshape(-1)
        if channel_wise:
            scales[name] = from_array(np.repeat(values, len(own) * head_size // values.size))
        else:
            scales[name] = from_array(np.resize(values, heads) if values.size <= heads else values)
    return scales


def as_parameters(tensors: Mapping[str, LazyTensor], model: Any) -> dict[str, LazyTensor]:
    """Scales under their parameters' names, which every v1 model accepts. Only ERNIE maps the stored names."""
    parameters = [name for name, _ in model.named_parameters() if ".attn.cache_" in name]

    def renamed(name: str) -> str:
        if not parameters or not (found := _NAME.fullmatch(name)):
            return name
        ending = f".{found[1]}.attn.cache_{found[2]}_{'scale' if found[3] == 'scale' else 'zp'}"
        return next((parameter for parameter in parameters if parameter.endswith(ending)), name)

    return {renamed(name): tensor for name, tensor in tensors.items()}
