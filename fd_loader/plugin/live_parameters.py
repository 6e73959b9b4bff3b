"""A live model's parameters, to the cache, and from it or the layout."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import product
from typing import Any

import paddle

from fd_loader.cache.entry import Entry
from fd_loader.cache.manifest import built_for
from fd_loader.checkpoint.order import in_order
from fd_loader.errors import LoaderError
from fd_loader.host.memory import Array, MiB
from fd_loader.layouts.fastdeploy.quirks import CLASSES
from fd_loader.loading import paddle_tensors
from fd_loader.loading.targets import match
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.windows import Job
from fd_loader.plugin import machete
from fd_loader.plugin.latents import MLA_DERIVED, as_the_servers_views, mla_layers
from fd_loader.plugin.probe import check_copies, check_quantizers
from fd_loader.plugin.settings import is_prequantized, setting
from fd_loader.quantize.recipe import Recipe
from fd_loader.tensor.lazy import LazyTensor, compute, concat, from_array

_HEAD = "lm_head.linear.weight"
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


def snapshot(model: Any, fd_config: Any) -> dict[str, LazyTensor]:
    """All that a hit must restore. It is read from the model, a slab at a time, as it is written."""
    tensors = own_parameters(model, fd_config)
    for prefix, layer in mla_layers(model).items():
        tensors |= {f"{prefix}.{name}": getattr(layer, name) for name in MLA_DERIVED}
    return {name: _lazy(tensor.detach()) for name, tensor in tensors.items()}


class MisfitError(LoaderError):
    """Tensors that the live model would not have made. None of them has been loaded."""


@contextmanager
def restoring(
    model: Any, fd_config: Any, tensors: Mapping[str, LazyTensor], recipe: Recipe | None
) -> Iterator[list[Job]]:
    """What to fill in a model that was built with its final shapes. A `recipe` says that we made the bytes, not it."""
    try:
        packed_layers, mla = machete.layers(model, tensors), mla_layers(model)
        plain = packed_layers if recipe else {}
        for layer in mla.values():
            layer.kv_b_proj = None  # otherwise its hook would derive MLA's tensors again, from quantized codes
        targets = own_parameters(model, fd_config)
        for (prefix, layer), attribute in product(mla.items(), MLA_DERIVED):
            name = f"{prefix}.{attribute}"
            targets[name] = _allocate(name, tensors)
            setattr(layer, attribute, targets[name])
        for name in plain:
            if list(tensors[name].shape[::-1]) != list(targets[name].shape):
                raise LoaderError(f"{name} has shape {list(targets[name].shape)}, which its codes do not fit")
            targets[name] = _allocate(name, tensors)
        jobs = match(targets, in_order(tensors))
        check_copies()
        if recipe:
            check_quantizers(model, recipe)
    except LoaderError as error:
        raise MisfitError(str(error)) from error
    embedding = _tied_embedding(model, targets)
    yield [job for job in jobs if embedding is None or job[0] != _HEAD]
    with paddle.no_grad():
        if embedding is not None:
            targets[_HEAD].set_value(embedding.T)
        for layer in mla.values():
            as_the_servers_views(layer, fd_config)
    for name, layer in plain.items():
        packed = machete.prepacked(targets[name], layer, tensors[f"{name}_scale"].dtype.name)
        paddle_tensors.lend(packed.reshape(layer.weight.shape).contiguous(), layer.weight)
        paddle_tensors.vacate(targets[name])
    if fd_config.quant_config is not None and not is_prequantized(fd_config):
        for layer in model.sublayers():
            _describe_source(layer)


def _tied_embedding(model: Any, parameters: Mapping[str, Any]) -> Any:
    """What the model's own loading would copy to its head, strides and all. None if the head is ours to fill."""
    if type(model).__name__ in CLASSES and setting(model, "tie_word_embeddings") and _HEAD in parameters:
        embedding = next(each for name, each in parameters.items() if name.endswith("embed_tokens.embeddings.weight"))
        head = parameters[_HEAD]  # only the embedding is padded, and a cast would need room for a copy
        return embedding if (embedding.dtype, list(embedding.shape)[::-1]) == (head.dtype, list(head.shape)) else None
    return None


def _describe_source(layer: Any) -> None:
    """A layer that quantizes as it loads goes on describing the weight that it was given."""
    if setting(layer, "quant_method.quant_config.is_checkpoint_bf16") is False:
        layer.quant_method.quant_config.is_checkpoint_bf16 = True
    if hasattr(layer, "weight_shape") and setting(layer, "quant_method.quant_config"):
        layer.weight_shape, layer.weight_dtype = [layer.input_size, layer.output_size], layer._dtype


def built_by(entry: Entry) -> Recipe | None:
    """The recipe by which we made an entry, or None if a server saved it."""
    return None if entry.saved_live else built_for(entry.manifest)[1]


def _allocate(name: str, tensors: Mapping[str, LazyTensor]) -> Any:
    if name not in tensors:
        raise LoaderError(f"the tensors lack {name}")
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
