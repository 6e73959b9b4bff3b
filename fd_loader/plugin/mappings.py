"""A PaddleFormers class's `_get_tensor_parallel_mappings`, turned into cuts that read only the rank's bytes."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from fd_loader.errors import LoaderError
from fd_loader.planning.expert_slots import runs
from fd_loader.tensor.lazy import LazyTensor, Shape, take

Action = Callable[[Any], Any]

_SLICING = {"is_column", "is_naive_2fuse", "is_naive_3fuse", "num_kv_groups", "is_old_qkv", "is_gqa"}


def resolve(actions: Mapping[str, Action], names: Mapping[str, object]) -> dict[str, Action]:
    """The action for each tensor that has one. A mapping's keys may lack the model's prefix."""
    bare = {key.lstrip("."): action for key, action in actions.items()}
    found = {name: bare.get(name) or bare.get(name.partition(".")[2]) for name in names}
    return {name: action for name, action in found.items() if action}


def cut(
    tensors: Mapping[str, LazyTensor], actions: Mapping[str, Action], tp_size: int
) -> tuple[dict[str, LazyTensor], dict[str, Action]]:
    """The tensors with every slicing action applied, and the other actions, which must run on the loaded arrays."""
    planned, remaining = dict(tensors), {}
    known: dict[object, tuple[int, list[range]] | None] = {}  # every layer repeats the same actions and shapes
    for name, action in actions.items():
        tensor = tensors[name]
        slices = None
        if isinstance(action, partial) and not action.args and action.keywords.keys() <= _SLICING and tensor.ndim:
            if (key := (action.func, *sorted(action.keywords.items()), tensor.shape)) not in known:
                known[key] = _as_slices(name, action, tensor.shape, tp_size)
            slices = known[key]
        if slices:
            planned[name] = take(tensor, *slices)
        else:
            remaining[name] = action
    return planned, remaining


def _as_slices(name: str, action: partial[Any], shape: Shape, tp_size: int) -> tuple[int, list[range]] | None:
    """Run the action on a thin array that holds its own indices, and see which it picks."""
    axis = len(shape) - 1 if action.keywords.get("is_column", True) else 0
    thin = [length if each == axis else min(length, 3) for each, length in enumerate(shape)]
    probe = np.arange(1, math.prod(thin) + 1).reshape(thin)
    try:
        result = np.asarray(action(probe))
    except AssertionError as error:
        raise LoaderError(f"{name} of shape {shape} cannot be cut for {tp_size} ranks: {error}") from None
    except Exception:  # it needs the real tensor
        return None
    if result.ndim != probe.ndim or not result.size or not np.isin(result, probe).all():
        return None
    first_line = np.moveaxis(result, axis, -1).reshape(-1, result.shape[axis])[0]
    picked = np.unravel_index(first_line.astype(np.intp) - 1, thin)[axis]
    if not np.array_equal(result, probe.take(picked, axis)):
        return None
    if len(picked) * tp_size < shape[axis]:
        raise LoaderError(f"{name}: {shape[axis]} does not divide among {tp_size} ranks, and the rest would be dropped")
    return axis, runs(picked.tolist())
