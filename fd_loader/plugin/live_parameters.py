"""A live model's parameters, to and from the cache."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from importlib import import_module
from typing import Any

import paddle

from fd_loader.cache.entry import Entry
from fd_loader.errors import LoaderError, listing
from fd_loader.host.memory import Array, MiB
from fd_loader.loading import paddle_tensors
from fd_loader.loading.delivery import load_into
from fd_loader.pipeline.filler import Filler
from fd_loader.plugin.settings import setting
from fd_loader.tensor.lazy import LazyTensor, compute, concat, from_array

MLA_DERIVED = ("k_b_proj_weight", "v_b_proj_weight")
"""What MLA derives from the unquantized `kv_b_proj`, and keeps as plain attributes."""

_DOWNLOAD = 32 * MiB


def own_parameters(model: Any, fd_config: Any) -> dict[str, Any]:
    """A draft model borrows the main model's embedding and head, which are not its to save or to fill."""
    main = setting(fd_config, "speculative_config.sharing_model")
    borrowed = set() if main is None or main is model else {id(parameter) for parameter in main.parameters()}
    return {name: parameter for name, parameter in model.named_parameters() if id(parameter) not in borrowed}


def release(model: Any, fd_config: Any) -> None:
    """Free a model that is to be built again. Its parameters' memory would outlive the last reference to it."""
    for parameter in own_parameters(model, fd_config).values():
        if parameter._is_initialized():
            paddle_tensors.vacate(parameter)


def mla_layers(model: Any) -> dict[str, Any]:
    return {name: layer for name, layer in model.named_sublayers() if type(layer).__name__ == "KVBatchLinear"}


def snapshot(model: Any, fd_config: Any) -> dict[str, LazyTensor]:
    """All that a hit must restore. It is read from the model, a slab at a time, as it is written."""
    tensors = own_parameters(model, fd_config)
    for prefix, layer in mla_layers(model).items():
        tensors |= {f"{prefix}.{name}": getattr(layer, name) for name in MLA_DERIVED}
    return {name: _lazy(tensor.detach()) for name, tensor in tensors.items()}


def restore(model: Any, fd_config: Any, entry: Entry, tensors: Mapping[str, LazyTensor], **options: Any) -> None:
    """Fill a model that was built for a hit. Names, shapes and types are checked before any byte moves."""
    machete = _machete_layers(model, entry)
    mla = mla_layers(model)
    for layer in mla.values():
        layer.kv_b_proj = None  # otherwise its hook would derive MLA's tensors again, from quantized codes
    targets = own_parameters(model, fd_config)
    for prefix, layer in mla.items():
        for attribute in MLA_DERIVED:
            name = f"{prefix}.{attribute}"
            targets[name] = _allocate(name, tensors)
            setattr(layer, attribute, targets[name])
    plain = [name for name in machete if entry.manifest["machete"][name]["state"] == "plain"]
    for name in plain:
        if list(tensors[name].shape[::-1]) != list(targets[name].shape):
            raise LoaderError(f"{name} has shape {list(targets[name].shape)}, which its cached codes do not fit")
        targets[name] = _allocate(name, tensors)

    load_into(targets, tensors, **options)

    for name in plain:
        layer, dtype = machete[name], tensors[f"{name}_scale"].dtype.name
        prepack = import_module("fastdeploy.model_executor.ops.gpu").machete_prepack_B
        packed = prepack(targets.pop(name), dtype, "uint4b8" if _is_wint4(layer) else "uint8b128", "")
        paddle_tensors.lend(packed.reshape(layer.weight.shape).contiguous(), layer.weight)


def _machete_layers(model: Any, entry: Entry) -> dict[str, Any]:
    """The layers that Machete runs, by their weights' names. Raises unless the entry has the same ones and groups."""
    layers = {
        f"{name}.weight": layer
        for name, layer in model.named_sublayers()
        if type(getattr(layer, "quant_method", None)).__name__ == "MacheteWeightOnlyLinearMethod"
    }
    if odd := layers.keys() ^ entry.manifest["machete"].keys():
        raise LoaderError(f"the model and the entry differ in whether Machete runs {listing(sorted(odd), 3)}")
    for name, layer in layers.items():
        groups, size = entry.manifest["machete"][name]["groups"], layer.quant_method.quant_config.group_size
        inputs = layer.weight.shape[0] * (8 if _is_wint4(layer) else 4)
        if groups * size != inputs:
            raise LoaderError(f"{name} uses Machete groups of {size}, and the entry has groups of {inputs // groups}")
        if (scale := layer.weight_scale).shape[0] != groups:  # declared before a later layer changed the shared size
            layer.weight_scale = layer.create_parameter(shape=[groups, scale.shape[1]], dtype=scale.dtype)
    return layers


def _is_wint4(layer: Any) -> bool:
    return bool(layer.quant_method.quant_config.name() == "wint4")


def _allocate(name: str, tensors: Mapping[str, LazyTensor]) -> Any:
    if name not in tensors:
        raise LoaderError(f"the entry lacks {name}")
    place = paddle.framework._current_expected_place()
    return paddle_tensors.empty(name, tensors[name].shape, tensors[name].dtype, place)


def _lazy(tensor: Any) -> LazyTensor:
    shape, dtype = tuple(tensor.shape), paddle_tensors.numpy_dtype(tensor)
    if dtype is None:
        raise LoaderError(f"a parameter of type {tensor.dtype} cannot be cached")
    if (memory := paddle_tensors.host_memory(tensor)) is not None:
        return from_array(memory)
    if not shape or 0 in shape:
        return from_array(paddle_tensors.download(tensor))

    def download(start: int, stop: int, filler: Filler, out: Array) -> None:
        out[...] = paddle_tensors.download(tensor[start:stop])

    step = max(1, _DOWNLOAD * shape[0] // (math.prod(shape) * dtype.itemsize))
    rows = [(start, min(start + step, shape[0])) for start in range(0, shape[0], step)]
    return concat([compute(partial(download, a, b), [], [((b - a, *shape[1:]), dtype)])[0] for a, b in rows])
