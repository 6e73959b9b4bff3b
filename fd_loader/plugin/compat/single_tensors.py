"""Tensors that FastDeploy asks for one at a time, whole or in slices."""

from __future__ import annotations

import os
from functools import lru_cache
from typing import Any

import numpy as np

from fd_loader.checkpoint.reading import Checkpoint, open_checkpoint
from fd_loader.errors import LoaderError
from fd_loader.host.memory import Array
from fd_loader.tensor.lazy import LazyTensor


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
        return np.asarray(tensor.numpy()[tuple(steps)])  # an array, even of no dimensions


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
