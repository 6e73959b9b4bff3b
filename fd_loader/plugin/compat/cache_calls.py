"""The cache functions of `load_weight_utils`, whose callers look for an entry and load the model in separate calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import paddle

from fd_loader.cache.store import Store
from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.reading import Checkpoint, Rank, open_checkpoint
from fd_loader.errors import LoaderError, listing, logger
from fd_loader.loading.filling import fill
from fd_loader.loading.paddle_tensors import materialize
from fd_loader.pipeline.filler import Filler
from fd_loader.plugin.head import with_stored_head
from fd_loader.plugin.latents import MLA_DERIVED, mla_layers
from fd_loader.plugin.live_parameters import built_by, restoring
from fd_loader.plugin.server_cache import ServerCache
from fd_loader.plugin.settings import cache_wanted, placement_of, with_final_shapes

log = logger(__name__)

# By the id of the config, from `is_weight_cache_enabled` to `save_model`. The model is built for a hit or a miss in
# between, so the answer must not change. Each value keeps its config alive, and so its id unique.
_looked_up: dict[int, ServerCache] = {}


def is_weight_cache_enabled(fd_config: Any, weight_cache_path: str = ".cache") -> tuple[bool, str | None, Any]:
    """Whether this rank has a sound, current entry; its folder (on a miss, the cache's); a context to build in."""
    if not cache_wanted() or fd_config.quant_config is None:
        return False, None, nullcontext()
    folder = Path(fd_config.model_config.model)
    try:
        checkpoint = open_checkpoint(folder)
    except LoaderError:  # the load itself will say why
        checkpoint = Checkpoint(folder, Config(), [Rank(folder, [], {})])
    directory = None if weight_cache_path == ".cache" else folder / weight_cache_path
    cache = _looked_up[id(fd_config)] = ServerCache(fd_config, checkpoint, placement_of(fd_config), directory=directory)
    store = cache.rank.store if cache.rank else Store(checkpoint.folder, cache.directory)
    building = with_final_shapes(fd_config) if cache.entry else nullcontext()
    return cache.entry is not None, str(cache.entry.path if cache.entry else store.folder), building


def through_cache(model: Any, fd_config: Any, load: Callable[[], Any]) -> Any:
    """Fill the model from the cache, or load it and save it. If nobody looked up an entry, it was built for a miss."""
    if not (looked_up := id(fd_config) in _looked_up):
        is_weight_cache_enabled(fd_config)
    cache = _looked_up.pop(id(fd_config), None)
    if not cache or not cache.rank or (cache.entry and not looked_up):
        return load()
    if cache.entry:
        try:  # the model cannot be built again from here, so damage is made good from the source
            tensors = cache.rank.tensors(rebuild=False)
            with_stored_head(cache.rank.identity.share.checkpoint, model, fd_config)
            with restoring(model, fd_config, tensors, built_by(cache.entry)) as jobs, Filler() as filler:
                return fill(jobs, filler, None, None)
        except LoaderError as error:
            cache.reject(str(error), delete=True)
            raise LoaderError(f"{error}\nThe entry has been removed, so the next start loads the checkpoint.") from None
    with cache.saving(model) as recorder:
        if recorder:
            recorder.read(tensor for weight in cache.rank.identity.share.selected for tensor in weight.parts.values())
        return load()


def load_weights_from_cache(model: Any, weights_iterator: Iterable[tuple[str, Any]]) -> None:
    """Copy saved parameters into a model, and give MLA its derived tensors. Names that it lacks are passed over."""
    mla = mla_layers(model)
    parameters, derived = dict(model.named_parameters()), set()
    for name, tensor in weights_iterator:
        prefix, _, attribute = name.rpartition(".")
        if prefix in mla and attribute in MLA_DERIVED:
            setattr(mla[prefix], attribute, tensor._copy_to(paddle.framework._current_expected_place(), True))
            derived.add(prefix)
        elif (parameter := parameters.get(name)) is None:
            log.info("%s is not a parameter of the model", name)
        elif list(parameter.shape) != list(tensor.shape):
            raise LoaderError(
                f"Shape mismatch: {name} is {list(tensor.shape)}, and its parameter {list(parameter.shape)}"
            )
        elif parameter.dtype != tensor.dtype:
            raise LoaderError(f"Type mismatch: {name} is {tensor.dtype}, and its parameter {parameter.dtype}")
        else:
            materialize(name, parameter)  # or copying would put it on the source's device
            with paddle.no_grad():
                parameter.copy_(tensor, True)
    if empty := [name for name, parameter in parameters.items() if not parameter._is_initialized()]:
        raise LoaderError(f"the cache leaves parameters unfilled: {listing(empty)}")
    for prefix, layer in mla.items():
        if prefix in derived:
            layer.kv_b_proj = None
        else:
            layer.process_weights_after_loading()
