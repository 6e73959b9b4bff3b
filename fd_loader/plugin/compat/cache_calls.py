"""The cache, for a caller that asks for the verdict and loads the model in separate calls."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import paddle

from fd_loader.cache.entry import DamagedError
from fd_loader.cache.manifest import signature
from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.reading import Checkpoint, Rank, open_checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.loading.paddle_tensors import materialize
from fd_loader.plugin import live_parameters as live
from fd_loader.plugin.cache_lookup import CacheLookup
from fd_loader.plugin.settings import cache_wanted, placement_of
from fd_loader.tensor.lazy import LazyTensor

log = logging.getLogger(__name__)

# From `is_weight_cache_enabled` to `save_model`, by config: the model is built for the verdict, so it must not change.
_verdicts: dict[int, tuple[Any, CacheLookup]] = {}


def decide(fd_config: Any, cache_path: str = ".cache") -> CacheLookup | None:
    if not cache_wanted() or fd_config.quant_config is None:
        return None
    folder = Path(fd_config.model_config.model)
    try:
        checkpoint = open_checkpoint(folder)
    except LoaderError:  # the load itself will say why
        checkpoint = Checkpoint(folder, Config(), [Rank(folder, [], {})])
    directory = None if cache_path == ".cache" else folder / cache_path
    verdict = CacheLookup(fd_config, checkpoint, placement_of(fd_config), directory=directory)
    _verdicts[id(fd_config)] = (fd_config, verdict)
    return verdict


def through_cache(model: Any, fd_config: Any, load: Callable[[], Any]) -> Any:
    """Fill the model from the cache, or load it and save it. Without an earlier verdict it was built for a miss."""
    decided = id(fd_config) in _verdicts
    verdict = _verdicts[id(fd_config)][1] if decided else decide(fd_config)
    _verdicts.pop(id(fd_config), None)
    if verdict is None or verdict.identity is None:
        return load()
    identity, entry = verdict.identity, verdict.entry
    if entry and decided:

        @cache
        def from_source() -> Mapping[str, LazyTensor]:
            verdict.store.drop(entry.path)
            return identity.planned

        def repair(damage: DamagedError) -> Mapping[str, LazyTensor]:
            """The model cannot be built again from here, but we may be able to compute what the entry held."""
            with suppress(LoaderError):
                if signature(from_source()) == signature(entry.stored):
                    return from_source()
            raise damage

        try:
            live.restore(model, fd_config, entry, entry.tensors(repair))
        except LoaderError as error:
            verdict.store.drop(entry.path)
            raise LoaderError(f"{error}\nThe entry has been removed, so the next start loads the checkpoint.") from None
        return None
    if entry:
        return load()
    with verdict.saving(model) as recorder:
        if recorder:
            recorder.read(tensor for weight in identity.share.selected for tensor in weight.parts.values())
        return load()


def copy_parameters(model: Any, pairs: Iterable[tuple[str, Any]]) -> None:
    absorbing = live.absorbing_layers(model)
    parameters, derived = dict(model.named_parameters()), set()
    for name, tensor in pairs:
        prefix, _, attribute = name.rpartition(".")
        if prefix in absorbing and attribute in live.ABSORBED:
            setattr(absorbing[prefix], attribute, tensor._copy_to(paddle.framework._current_expected_place(), True))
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
    for prefix, layer in absorbing.items():
        if prefix in derived:
            layer.kv_b_proj = None
        else:
            layer.process_weights_after_loading()
