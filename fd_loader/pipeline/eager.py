"""Lazy tensors as new arrays, at once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from fd_loader.host.memory import Allocator, Array, MiB, raw
from fd_loader.pipeline.executor import Pipeline
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.overflow import naming_overflows
from fd_loader.pipeline.pieces import slab_length
from fd_loader.storage.file_reader import read_once
from fd_loader.storage.files import File
from fd_loader.storage.routes import Routes
from fd_loader.tensor.lazy import LazyTensor, View

_COMPARED = 32 * MiB
_THREADED_FROM = MiB  # one thread fills a smaller tensor sooner than two


def read(tensors: Sequence[LazyTensor]) -> list[Array]:
    if len(tensors) == 1 and tensors[0].nbytes < _THREADED_FROM:
        return [_read_small(tensors[0])]
    with naming_overflows(()), Filler() as filler:
        arrays = [filler.empty_like(tensor) for tensor in tensors]
        Pipeline(zip(arrays, tensors, strict=True), filler, allocate=lambda batch: batch.keys).run()
    return arrays


def same_bytes(first: LazyTensor, second: LazyTensor) -> bool:
    """Whether two tensors have one shape, type and content. They are read some rows at a time."""
    if (first.shape, first.dtype) != (second.shape, second.dtype) or first is second or not first.nbytes:
        return (first.shape, first.dtype) == (second.shape, second.dtype)
    pair = [tensor if tensor.ndim else tensor.unsqueeze(0) for tensor in (first, second)]
    rows, step = pair[0].shape[0], slab_length(pair[0], 0, _COMPARED)
    parts = (read([each.narrow(0, top, min(top + step, rows)) for each in pair]) for top in range(0, rows, step))
    return all(np.array_equal(raw(ours), raw(theirs)) for ours, theirs in parts)


def _read_small(tensor: LazyTensor) -> Array:
    plain = tensor.nbytes and Routes().io != "direct"
    if plain and isinstance(tensor, View) and isinstance(tensor.source, File) and tensor.is_verbatim:
        out = Allocator().empty(tensor.shape, tensor.dtype)
        read_once(tensor.source, tensor.offset, raw(out))
        return out
    with naming_overflows(()), Filler() as filler:
        return filler.fetch(tensor)


LazyTensor._read = lambda tensor: read([tensor])[0]
