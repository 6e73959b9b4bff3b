"""The direct route: a model that is built with its final shapes, and filled from the `fastdeploy` layout."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from fd_loader.cache.rank_cache import RankCache
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError
from fd_loader.host.cores import usable_cores
from fd_loader.host.memory import Allocator
from fd_loader.kernels.copying import compiled
from fd_loader.layouts import fastdeploy
from fd_loader.layouts.fastdeploy.quirks import CLASSES
from fd_loader.placement import Placement
from fd_loader.plugin import probe
from fd_loader.plugin.live_parameters import MisfitError
from fd_loader.plugin.settings import is_prequantized, recipe_of, route_wanted, setting
from fd_loader.quantize.recipe import Recipe
from fd_loader.tensor.dtypes import FP8
from fd_loader.tensor.lazy import LazyTensor

# Bytes of bfloat16 a second: the least that one core reads and quantizes, and a rank's stock loader on a GPU.
_CORE_SPEED, _STOCK_SPEED = 1.5e9, 3e9
_KERNELS_FROM = 16 << 20  # bytes of a transposed tensor


class Parameters(NamedTuple):
    recipe: Recipe | None
    """None for an entry that a server saved."""
    tensors: Mapping[str, LazyTensor]


def plan(fd_config: Any, checkpoint: Checkpoint, placement: Placement, cache: RankCache | None) -> Parameters:
    """The rank's parameters. The error, if any, says why FastDeploy's layers must make them instead."""
    if (wanted := route_wanted(fd_config)) == "layers":
        raise LoaderError("it was asked for")
    name = setting(fd_config, "model_config.architectures", ["this model"])[0]
    if name not in CLASSES or setting(fd_config, "model_config.model_impl") == "paddleformers":
        raise _untested(name)
    if is_prequantized(fd_config) and not any(tensor.dtype == FP8 for tensor in checkpoint.values()):
        raise LoaderError("FastDeploy takes the checkpoint for one that is quantized already")
    if cache and cache.unconfirmed:
        raise LoaderError("a cache entry is to be compared with what they make")
    recipe = cache.identity.recipe if cache else recipe_of(fd_config, checkpoint.config)
    quantizes = (recipe.dense or recipe.experts) and not is_prequantized(fd_config)
    if wanted == "auto" and quantizes:
        _check_cores()
    if cache:
        tensors = cache.identity.planned
    else:
        tensors = fastdeploy.tensors(fastdeploy.share_for(checkpoint, placement, recipe), recipe)
    if quantizes or any(map(_is_transposed, tensors.values())):
        threading.Thread(target=_load_kernels, args=[recipe], name="fd_loader kernels").start()
    return Parameters(recipe, tensors)


def check_class(kind: Any) -> None:
    """Another class, or a plugin's in its name, may have the same parameters and change the values as it loads them."""
    modules = (kind.__module__, kind.load_weights.__module__)
    if kind.__name__ not in CLASSES or not all(module.startswith("fastdeploy.") for module in modules):
        raise _untested(f"{kind.__name__} of {modules[1]}")


def _untested(name: str) -> MisfitError:
    return MisfitError(f"the layout is not known to be what {name} makes")


def _check_cores() -> None:
    ranks = os.environ.get("PADDLE_LOCAL_SIZE", "")
    cores = usable_cores() / max(1, int(ranks) if ranks.isdecimal() else 1)
    if cores * _CORE_SPEED < _STOCK_SPEED:
        raise LoaderError(f"this rank has {cores:.2g} of the {_STOCK_SPEED / _CORE_SPEED:g} cores that outpace a GPU")


def _is_transposed(tensor: LazyTensor) -> bool:
    return tensor.nbytes >= _KERNELS_FROM and next(tensor.views()).strides[-1] > tensor.dtype.itemsize


def _load_kernels(recipe: Recipe) -> None:
    """Import Numba and load what it has compiled, while the calling thread builds the model."""
    with suppress(Exception):  # the load meets the same fault, and reports it
        square = np.zeros((1024, 1024), np.uint16)
        compiled("matrix_copies").transpose(square, Allocator().empty(square.shape, square.dtype))
        for method in filter(None, {recipe.dense, recipe.experts}):
            probe.ours(method, recipe.dtype)
