"""FastDeploy's `load_weight_utils`, for servers that import that module directly: the same functions on our core.

Configs may be plain namespaces. Iterators are threaded, bounded in memory, and yield in natural order.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from fd_loader.cache.entry import MANIFEST, Entry
from fd_loader.checkpoint.discovery import discover, rank_folders
from fd_loader.checkpoint.kv_scales import FASTDEPLOY_SCALES, FP8_CACHE, read_scales, scale_files
from fd_loader.checkpoint.order import in_order
from fd_loader.checkpoint.reading import open_checkpoint, read_files
from fd_loader.errors import LoaderError, listing, logger
from fd_loader.host.memory import Array
from fd_loader.loading.delivery import load, stream
from fd_loader.loading.paddle_tensors import from_numpy, paddle
from fd_loader.plugin.compat.cache_calls import is_weight_cache_enabled as is_weight_cache_enabled
from fd_loader.plugin.compat.cache_calls import load_weights_from_cache as load_weights_from_cache
from fd_loader.plugin.compat.cache_calls import through_cache
from fd_loader.plugin.compat.single_tensors import PySafeSlice, stored_tensor
from fd_loader.plugin.head import restore_stored_head
from fd_loader.plugin.settings import reading_options, setting
from fd_loader.plugin.v0 import planned_by_class
from fd_loader.tensor.dtypes import float_dtype

log = logger(__name__)

DEFAULT_NUM_THREADS = 8

Pairs = Iterator[tuple[str, Any]]
StateDict = dict[str, Any]


def natural_key(s: str) -> list[int | str]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", s))]


def layers_are_grouped(keys: Iterable[str]) -> bool:
    numbers = (int(found[1]) for key in keys if (found := re.search(r"layers\.([0-9]+)", key)))
    runs = [number for number, _ in itertools.groupby(numbers)]
    return len(runs) == len(set(runs))


def get_model_path(fd_config: Any) -> str:
    """This rank's folder, if the model has rank folders. FastDeploy's layers then need `is_pre_sharded` set."""
    path = fd_config.model_config.model
    if not (folders := _rank_folders(path, fd_config)):
        return str(path)
    fd_config.load_config.is_pre_sharded = len(folders) > 1
    return str(folders[fd_config.parallel_config.tensor_parallel_rank])


def get_all_weights_file(model_path: str) -> tuple[list[str], dict[str, str], bool, bool]:
    """The files, each tensor's file, whether they are safetensors, and whether they hold each layer together."""
    files = {path: names for found in discover(Path(model_path)) for path, names in found.files.items()}
    paths = sorted(map(str, files), key=natural_key)
    if not paths[0].endswith(".safetensors"):
        return paths, {}, False, False
    homes = {name: path for path in paths for name in sorted(files[Path(path)] or read_files([path]), key=natural_key)}
    return paths, {name: homes[name] for name in sorted(homes, key=natural_key)}, True, layers_are_grouped(homes)


def get_weight_iterator(model_path: str, load_config: Any = None) -> Pairs:
    """A folder's weights, then its KV-cache scales. A cache entry's are checksummed as they are read."""
    folder = Path(model_path)
    if (folder / MANIFEST).exists() and folder.name.startswith("entry-"):
        yield from stream(Entry.open(folder).tensors(), **reading_options(load_config))
        return
    checkpoint = open_checkpoint(folder)
    yield from stream(checkpoint.rank(1, 0).tensors, **reading_options(load_config))
    for path in scale_files(checkpoint.config, folder):
        yield from kv_cache_scale_iterator(str(path))


def safetensors_weights_iterator(safe_tensor_list: list[str]) -> Pairs:
    yield from stream(read_files(safe_tensor_list))


def multi_thread_safetensors_weights_iterator(
    safe_tensor_list: list[str], max_workers: int = 4, disable_mmap: bool = False
) -> Pairs:
    """Files are never mapped, so `disable_mmap` always holds."""
    yield from stream(read_files(safe_tensor_list), threads=max_workers)


def safetensors_weights_iterator_ordered(ordered_weight_map: dict[str, str]) -> Pairs:
    """The named tensors, in the map's own order."""
    held = {path: read_files([path]) for path in set(ordered_weight_map.values())}
    if absent := [name for name, path in ordered_weight_map.items() if name not in held[path]]:
        raise LoaderError(f"the files lack tensors that the map places in them: {listing(absent)}")
    names = list(ordered_weight_map)
    numbered = {str(number): held[ordered_weight_map[name]][name] for number, name in enumerate(names)}
    with contextlib.closing(stream(numbered)) as pairs:
        yield from ((names[int(number)], tensor) for number, tensor in pairs)


def pdparams_weight_iterator(paddle_file_list: list[str]) -> Pairs:
    yield from stream(read_files(paddle_file_list))


def fast_weights_iterator(safe_tensor_list: list[str]) -> Pairs:
    """Slices that read what is asked of them: `piece[:, 0:128]`, or `piece.get()` for all of it."""
    for name, tensor in in_order(read_files(safe_tensor_list)):
        yield name, PySafeSlice(tensor)


def kv_cache_scale_iterator(kv_cache_scale_json_path: str) -> Pairs:
    """Each scale times 448, rounded once to Paddle's default type."""
    dtype = float_dtype(paddle.get_default_dtype())
    for name, scale in read_scales(Path(kv_cache_scale_json_path), any_names=True).items():
        yield name, _on_device(scale.astype(dtype).numpy())


def load_kv_cache_scale(fd_config: Any, state_dict: StateDict) -> None:
    """Add every layer's K and V scale. Those that the state dict has already need not be in the file."""
    model = fd_config.model_config
    path = model.kv_cache_quant_scale_path
    scales = dict(kv_cache_scale_iterator(path)) if os.path.exists(path) else {}
    within = f"{model.prefix_layer_name}."
    state_dict.update((name, scale) for name, scale in scales.items() if f".{within}" in f".{name}")
    present = {name[name.find(within) :] for name in state_dict if name.endswith(FASTDEPLOY_SCALES)}
    for layer, scale in itertools.product(range(model.num_hidden_layers), FASTDEPLOY_SCALES):
        if (name := f"{within}{layer}.{scale}") not in present:
            raise LoaderError(f"the FP8 KV cache needs {name}, which is neither in {path} nor among the weights")


def load_reordered_experts(model_path: str, key_name: str) -> Any:
    """One tensor, on the current device."""
    return _on_device(stored_tensor(model_path, key_name).numpy())


def load_pre_sharded_checkpoint(model_path: str, local_rank: int) -> StateDict:
    return dict(get_weight_iterator(os.path.join(model_path, f"rank{local_rank}")))


def load_ep_checkpoint(cls: Any, model_path: str, fd_config: Any, return_numpy: bool = False) -> StateDict:
    """This rank's experts, all experts' activation scales, and its TP part of everything else."""
    tensors, actions = planned_by_class(open_checkpoint(model_path), cls, fd_config)
    state_dict = load(tensors, framework="numpy")
    for name, array in state_dict.items():
        value = actions[name](array) if name in actions else array
        state_dict[name] = value if return_numpy or not isinstance(value, np.ndarray) else _on_device(value)
    return state_dict


def load_composite_checkpoint(model_path: str, cls: Any, fd_config: Any, return_numpy: bool = True) -> StateDict:
    """This rank's weights under EP, TP or rank folders, with the KV scales if the cache is FP8."""
    parallel, folders = fd_config.parallel_config, _rank_folders(model_path, fd_config)
    if folders and not setting(parallel, "use_ep"):
        state_dict = load_pre_sharded_checkpoint(model_path, parallel.tensor_parallel_rank)
    else:
        state_dict = load_ep_checkpoint(cls, model_path, fd_config, return_numpy)
    if not state_dict:
        raise LoaderError(f"weight not found in {model_path}")
    if setting(fd_config, "quant_config.kv_cache_quant_type") == FP8_CACHE:
        load_kv_cache_scale(fd_config, state_dict)
    return state_dict


def deal_state_dict(state_dict: StateDict) -> None:
    """Move the tensors' storage to pinned memory, in place."""
    for tensor in state_dict.values():
        if tensor._is_initialized() and not tensor.place.is_cuda_pinned_place():
            tensor._copy_to(paddle.CUDAPinnedPlace(), True)._share_underline_tensor_to(tensor)


def save_model(model_arg_name: str = "model", config_arg_name: str = "fd_config") -> Callable[[Any], Any]:
    """Decorate a function that loads a model. After a miss the model is saved; on a hit the cache fills it instead."""

    def decorate(load_weights: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load_weights)
        def cached_load(*args: Any, **kwargs: Any) -> Any:
            given = inspect.signature(load_weights).bind(*args, **kwargs)
            given.apply_defaults()
            model, fd_config = given.arguments[model_arg_name], given.arguments[config_arg_name]

            def from_checkpoint() -> Any:
                result = load_weights(*args, **kwargs)
                restore_stored_head(model, fd_config)
                return result

            return through_cache(model, fd_config, from_checkpoint)

        return cached_load

    return decorate


def measure_time(prefix: str = "Model loading") -> Callable[[Any], Any]:
    """Decorate a function to log its time.

    If it loads a `model` by an `fd_config`, a stored head is restored too. We see a v0 loader's model only here.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            began = time.perf_counter()
            result = function(*args, **kwargs)
            if inspect.isfunction(function):  # a built-in may have no signature
                given = inspect.signature(function, follow_wrapped=False).bind(*args, **kwargs).arguments
                restore_stored_head(given.get("model"), given.get("fd_config"))
            log.info("%s took %.3f seconds", prefix, time.perf_counter() - began)
            return result

        return timed

    return decorate


def _rank_folders(model_path: str, fd_config: Any) -> list[Path]:
    folders, size = rank_folders(Path(model_path)), fd_config.parallel_config.tensor_parallel_size
    if folders and len(folders) != size:
        raise LoaderError(f"{model_path} was cut for tp{len(folders)}, not for tp{size}")
    return folders


def _on_device(array: Array) -> Any:
    tensor = from_numpy(np.require(array, requirements="C"))
    place = paddle.framework._current_expected_place()
    return tensor if isinstance(place, paddle.CPUPlace) else tensor._copy_to(place, True)
