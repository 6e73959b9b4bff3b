"""A GGUF checkpoint's packed tensors as values."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import overload

from fd_loader.checkpoint.reading import Checkpoint
from fd_loader.errors import LoaderError
from fd_loader.formats.gguf_values import dequantized
from fd_loader.tensor.dtypes import float_dtype
from fd_loader.tensor.lazy import LazyTensor, as_lazy

Tensors = Mapping[str, LazyTensor]


@overload
def dequantize(source: LazyTensor, dtype: object = ...) -> LazyTensor: ...
@overload
def dequantize(source: Checkpoint, dtype: object = ...) -> Checkpoint: ...
@overload
def dequantize(source: Tensors, dtype: object = ...) -> Tensors: ...
def dequantize(source: LazyTensor | Tensors, dtype: object = "float32") -> LazyTensor | Tensors:
    """A tensor, a plan or a checkpoint in which every tensor of a GGUF block type has its values, as `dtype`.

    Nothing is read until the result is. Tensors of other types are left as they are.
    """
    if isinstance(source, Checkpoint):
        return replace(source, ranks=[replace(rank, tensors=dequantize(rank.tensors, dtype)) for rank in source.ranks])
    cast = float_dtype(dtype)
    if not isinstance(source, Mapping):
        return dequantized(as_lazy(source), cast)
    tensors = {}
    for name, tensor in source.items():
        try:
            tensors[name] = dequantized(as_lazy(tensor), cast)
        except LoaderError as error:
            raise LoaderError(f"{name}: {error}") from None
    return tensors
