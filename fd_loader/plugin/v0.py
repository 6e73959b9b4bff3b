"""The state dict from which FastDeploy's v0 layers pop their weights: what it holds, and reading it on demand."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from fd_loader.checkpoint.order import in_order
from fd_loader.checkpoint.rank_inputs import rank_inputs
from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError
from fd_loader.families import family_of
from fd_loader.host.memory import MiB
from fd_loader.host.progress import Advance
from fd_loader.layouts import checkpoint as layout
from fd_loader.loading.delivery import load
from fd_loader.loading.paddle_tensors import from_numpy
from fd_loader.placement import Placement
from fd_loader.planning.expert_choice import with_experts
from fd_loader.planning.expert_slots import experts_in
from fd_loader.planning.share import share_of
from fd_loader.plugin import mappings
from fd_loader.plugin.audit import LAYER_ERRORS
from fd_loader.plugin.feed import can_cut
from fd_loader.plugin.kv_cache import own_heads_first, with_live_kv_cache
from fd_loader.plugin.mappings import Action
from fd_loader.plugin.settings import placement_of, setting
from fd_loader.tensor.lazy import LazyTensor

Planned = tuple[dict[str, LazyTensor], dict[str, Action]]
"""Tensors, and the actions that must still run on some of them."""

_READ_AHEAD = 128 * MiB
_OUTPUT_PROJECTION = re.compile(r".*\.([0-9]+)\.self_attn\.o_proj\.\w+")


def planned(checkpoint: Checkpoint, placement: Placement, model_class: Callable[[], Any], fd_config: Any) -> Planned:
    """By the family's rules where they cover the checkpoint, and else by the model class's own mappings."""
    checkpoint = with_live_kv_cache(checkpoint, fd_config)
    share = share_of(rank_inputs(checkpoint, placement), qkv_end_to_end=True)
    if share.index.no_rules or not can_cut(share):
        whole = share.inputs.tensors
        tensors, actions = by_mappings(whole, model_class(), fd_config, cut=len(checkpoint.ranks) == 1)
    else:
        tensors, actions = layout.tensors(share), {}
    scales = own_heads_first(tensors, fd_config, placement)
    return tensors | scales, {name: action for name, action in actions.items() if name not in scales}


def planned_by_class(checkpoint: Checkpoint, model_class: Any, fd_config: Any) -> Planned:
    """Cut by the class's mappings, as callers of `load_weight_utils` expect, or else by the family's rules.

    Mappings cannot choose among stacked experts, or check rank folders against EP. And from Python 3.11 on,
    FastDeploy's own match no layer's weights.
    """
    parallel, in_folders = fd_config.parallel_config, len(checkpoint.ranks) > 1
    stored = checkpoint.rank(parallel.tensor_parallel_size, parallel.tensor_parallel_rank).tensors
    tensors, actions = by_mappings(stored, model_class, fd_config, cut=not in_folders)

    by_expert = setting(parallel, "expert_parallel_size", 1) > 1 and hasattr(parallel, "expert_parallel_rank")
    cannot_choose = by_expert and (in_folders or any(tensor.ndim == 3 for tensor in stored.values()))
    cut = any(name in actions or tensors[name] is not stored[name] for name in tensors if ".self_attn." in name)
    failed_to_cut = not cut and parallel.tensor_parallel_size > len(checkpoint.ranks)
    if not family_of(checkpoint.config) or not (cannot_choose or failed_to_cut):
        return tensors, actions
    share = share_of(rank_inputs(checkpoint, placement_of(fd_config)))
    added_later = share.inputs.file_scales  # by `load_kv_cache_scale`
    return {name: tensor for name, tensor in layout.tensors(share).items() if name not in added_later}, {}


def by_mappings(tensors: Mapping[str, LazyTensor], model_class: Any, fd_config: Any, *, cut: bool = True) -> Planned:
    """The rank's experts, and its part of whatever the class's mappings cut. Under EP, experts stay whole."""
    parallel, model = fd_config.parallel_config, fd_config.model_config
    by_expert = hasattr(parallel, "num_experts_per_rank")
    if by_expert:
        draft = setting(fd_config, "speculative_config.model_type") == "mtp"
        nested = any(".mtp_block." in name for name in tensors)
        tensors = {
            n: t for n, t in tensors.items() if ".experts." not in n or (".mtp_block." in n) == (draft and nested)
        }
        tensors = with_experts(tensors, _own_experts(fd_config))
    if parallel.tensor_parallel_size == 1 or not cut:
        return dict(tensors), {}

    sequences = bool(setting(parallel, "use_sequence_parallel_moe"))
    start = setting(model, "moe_layer_start_index", 0)
    start = min(start) if isinstance(start, list) else start

    def stays_whole(name: str) -> bool:
        found = _OUTPUT_PROJECTION.fullmatch(name)
        return (by_expert and ".experts." in name) or bool(sequences and found and int(found[1]) >= start)

    model.pretrained_config.use_sequence_parallel_moe = sequences
    actions = mappings.resolve(model_class._get_tensor_parallel_mappings(model.pretrained_config), tensors)
    actions = {name: action for name, action in actions.items() if not stays_whole(name)}
    return mappings.cut(tensors, actions, parallel.tensor_parallel_size)


def _own_experts(fd_config: Any) -> set[int]:
    """The same slots in each group of experts, text and then vision."""
    parallel, counts = fd_config.parallel_config, setting(fd_config, "model_config.moe_num_experts")
    slots = range(parallel.num_experts_start_offset, parallel.num_experts_start_offset + parallel.num_experts_per_rank)
    counts = counts if isinstance(counts, list) else [counts or slots.stop]
    return {expert for group in range(len(counts)) for expert in experts_in(slots, counts[: group + 1])}


class LazyStateDict(MutableMapping[str, Any]):
    """Reads a weight when it is asked for, along with the next few, so that the host never holds the whole model."""

    def __init__(
        self, tensors: Mapping[str, LazyTensor], actions: Mapping[str, Action], threads: int | None, advance: Advance
    ) -> None:
        self._values: dict[str, Any] = dict(in_order(tensors))
        self._order = list(self._values)
        self._positions = {name: position for position, name in enumerate(self._order)}
        self._actions, self._threads, self._advance = actions, threads, advance
        self._ahead: dict[str, Any] = {}
        self._seen: set[str] = set()
        self._last_requested: object = None

    @property
    def was_read(self) -> bool:
        return bool(self._seen)

    @contextmanager
    def explaining(self, folder: Path) -> Iterator[None]:
        """Name the weight at which a layer failed. One that lacks an expert may raise `OSError` from the files."""
        try:
            yield
        except LoaderError:
            raise
        except KeyError as error:
            raise LoaderError(f"{folder} lacks {error.args[0]}, which the model needs") from error
        except (*LAYER_ERRORS, OSError) as error:
            if self._last_requested is None:
                raise
            if self._last_requested not in self._positions:
                raise LoaderError(f"{folder} lacks {self._last_requested}, which the model needs: {error}") from error
            raise LoaderError(
                f"the model cannot take {self._last_requested}, or a weight of its layer: {error!r}"
            ) from error

    def __getitem__(self, name: str) -> Any:
        self._last_requested = name
        if not isinstance(value := self._values[name], LazyTensor):
            return value
        if name not in self._ahead:
            self._read_from(name)
        if name not in self._seen:
            self._seen.add(name)
            self._advance(value.nbytes)
        array = self._ahead.pop(name)
        array = self._actions[name](array) if name in self._actions else array
        return array if isinstance(array, paddle.Tensor) else from_numpy(np.require(array, requirements="C"))

    def _read_from(self, name: str) -> None:
        wanted, size = {name: self._values[name]}, 0
        for other in itertools.islice(self._order, self._positions[name] + 1, None):
            if other not in self._seen and other not in self._ahead and isinstance(self._values.get(other), LazyTensor):
                if (size := size + self._values[other].nbytes) > _READ_AHEAD:
                    break
                wanted[other] = self._values[other]
        while sum(array.nbytes for array in self._ahead.values()) > _READ_AHEAD:
            del self._ahead[next(iter(self._ahead))]
        self._ahead |= load(wanted, framework="numpy", threads=self._threads, progress=False)

    def __setitem__(self, name: str, value: Any) -> None:
        self._values[name] = value

    def __delitem__(self, name: str) -> None:
        del self._values[name]

    def __contains__(self, name: object) -> bool:
        self._last_requested = name
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)
