"""What `load_weight_utils` needs beyond the core, to keep the habits of FastDeploy's module."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import paddle

from fd_loader.cache.entry import DamagedError
from fd_loader.cache.manifest import signature
from fd_loader.checkpoint.config import Config
from fd_loader.checkpoint.reading import Checkpoint, Rank, open_checkpoint
from fd_loader.errors import LoaderError, listing
from fd_loader.families import family_of
from fd_loader.io.memory import Array
from fd_loader.layouts import fastdeploy, plan
from fd_loader.planning.kv_scales import scales_from_file
from fd_loader.runtime.paddle_tensors import materialize
from fd_loader.server import live, v0
from fd_loader.server.caching import Verdict
from fd_loader.server.settings import cache_wanted, placement_of, setting
from fd_loader.tensor.lazy import LazyTensor

log = logging.getLogger(__name__)

# From `is_weight_cache_enabled` to `save_model`, by config: the model is built for the verdict, so it must not change.
_verdicts: dict[int, tuple[Any, Verdict]] = {}


class PySafeSlice:
    """A tensor that reads what it is indexed for. FastDeploy recognises such slices by this class name."""

    def __init__(self, tensor: LazyTensor) -> None:
        self._tensor = tensor
        self.shape, self.dtype = list(tensor.shape), tensor.dtype

    def get_shape(self) -> list[int]:
        return self.shape

    def get(self) -> Array:
        return self._tensor.numpy()

    def __getitem__(self, index: Any) -> Any:
        items = list(index) if isinstance(index, tuple) else [index]
        if not all(item is ... or isinstance(item, slice) for item in items):
            return self.get()[index]
        if ... in items:
            at = items.index(...)
            items[at : at + 1] = [slice(None)] * (len(self.shape) - len(items) + 1)
        tensor, steps = self._tensor, []
        for axis, item in enumerate(items):
            wanted = range(*item.indices(self.shape[axis]))
            first, last = sorted((wanted[0], wanted[-1])) if wanted else (0, -1)
            tensor = tensor.narrow(axis, first, last + 1)
            steps.append(slice(None, None, wanted.step))
        return tensor.numpy()[tuple(steps)]


def stored_tensor(folder: str, name: str) -> LazyTensor:
    """Layers ask for missing experts one at a time, so the headers are kept for as long as the files are unchanged."""
    with os.scandir(folder) as found:
        stats = frozenset((item.name, item.stat().st_ctime_ns) for item in found if item.is_file())
    checkpoint = _opened(os.path.abspath(folder), stats)
    if name not in checkpoint:
        raise LoaderError(f"{folder} has no tensor {name}")
    return checkpoint[name]


@lru_cache(maxsize=2)
def _opened(folder: str, stats: object) -> Checkpoint:
    return open_checkpoint(folder)


def planned(checkpoint: Checkpoint, model_class: Any, fd_config: Any) -> v0.Planned:
    """By the class's mappings, as the caller expects, unless they fall short and the family's rules are known.

    Mappings cannot choose among stacked experts, or check rank folders against EP. And from Python 3.11 on,
    FastDeploy's own match no layer's weights.
    """
    parallel, in_folders = fd_config.parallel_config, len(checkpoint.ranks) > 1
    stored = checkpoint.rank(parallel.tensor_parallel_size, parallel.tensor_parallel_rank).tensors
    tensors, actions = v0.by_mappings(stored, model_class, fd_config, cut=not in_folders)

    by_expert = setting(parallel, "expert_parallel_size", 1) > 1 and hasattr(parallel, "expert_parallel_rank")
    cannot_choose = by_expert and (in_folders or any(tensor.ndim == 3 for tensor in stored.values()))
    cut = any(name in actions or tensors[name] is not stored[name] for name in tensors if ".self_attn." in name)
    failed_to_cut = not cut and parallel.tensor_parallel_size > len(checkpoint.ranks)
    if not family_of(checkpoint.config) or not (cannot_choose or failed_to_cut):
        return tensors, actions
    scales = scales_from_file(checkpoint.config, checkpoint.folder)  # `load_kv_cache_scale` adds those
    return {name: t for name, t in plan(checkpoint, placement_of(fd_config)).items() if name not in scales}, {}


def decide(fd_config: Any, cache_path: str = ".cache") -> Verdict | None:
    if not cache_wanted() or fd_config.quant_config is None:
        return None
    folder = Path(fd_config.model_config.model)
    try:
        checkpoint = open_checkpoint(folder)
    except LoaderError:  # the load itself will say why
        checkpoint = Checkpoint(folder, Config(), [Rank(folder, [], {})])
    directory = None if cache_path == ".cache" else folder / cache_path
    verdict = Verdict(fd_config, checkpoint, placement_of(fd_config), directory=directory)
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
            return fastdeploy.tensors(identity.share, identity.recipe)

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
        assert recorder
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
