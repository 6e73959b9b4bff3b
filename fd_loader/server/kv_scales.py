"""KV-cache scales as CUDA's attention wants them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.io.memory import Array
from fd_loader.planning.kv_scales import scales_from_file
from fd_loader.server.settings import on_cuda, setting
from fd_loader.sharding.modules import Span
from fd_loader.sharding.placement import Placement
from fd_loader.tensor.filler import Filler
from fd_loader.tensor.lazy import LazyTensor, compute

_NAME = re.compile(
    r"(?:.*\.)?((?:layers|mtp_block)\.[0-9]+\.self_attn)\.cache([kv])_matmul\.activation_(scale|zero_point)"
)


def with_live_kv_cache(checkpoint: Checkpoint, fd_config: Any) -> Checkpoint:
    """A server's flags can ask for a type of KV cache of which `config.json` knows nothing."""
    kind = setting(fd_config, "quant_config.kv_cache_quant_type")
    return checkpoint.with_kv_cache(kind) if kind else checkpoint


def stored_with_scales(checkpoint: Checkpoint, placement: Placement) -> dict[str, LazyTensor]:
    """All that the rank starts from, uncut."""
    rank = checkpoint.rank(placement.tp_size, placement.tp_rank)
    return {**rank.tensors, **scales_from_file(checkpoint.config, rank.folder, checkpoint.folder)}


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
        places = np.arange(math.prod(tensors[name].shape))
        if places.size in (heads, heads * head_size):
            places = places.reshape(heads, -1)[own.start : own.stop].reshape(-1)
        if channel_wise:
            places = np.repeat(places, len(own) * head_size // places.size)
        elif places.size <= heads:
            places = np.resize(places, heads)
        scales[name] = _gathered(tensors[name], places)
    return scales


def _gathered(tensor: LazyTensor, places: Array) -> LazyTensor:
    """Lazy, so that the cache sees these bytes being read, and notices when they change."""

    def run(filler: Filler, out: Array) -> None:
        out[...] = filler.fetch(tensor).reshape(-1)[places]

    return compute(run, [tensor], [(places.shape, tensor.dtype)])[0]


def as_parameters(tensors: Mapping[str, LazyTensor], model: Any) -> dict[str, LazyTensor]:
    """Scales under their parameters' names, which every v1 model accepts. Only ERNIE maps the stored names."""
    parameters = [name for name, _ in model.named_parameters() if ".attn.cache_" in name]

    def renamed(name: str) -> str:
        if not parameters or not (found := _NAME.fullmatch(name)):
            return name
        ending = f".{found[1]}.attn.cache_{found[2]}_{'scale' if found[3] == 'scale' else 'zp'}"
        return next((parameter for parameter in parameters if parameter.endswith(ending)), name)

    return {renamed(name): tensor for name, tensor in tensors.items()}
