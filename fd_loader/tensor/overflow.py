"""Refusing a cast to a type that cannot hold a value, and finding the tensor that it was for."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain

import ml_dtypes
import numpy as np

from fd_loader.errors import LoaderError
from fd_loader.io.files import File
from fd_loader.io.memory import Array
from fd_loader.tensor.dtypes import DType
from fd_loader.tensor.lazy import LazyTensor, View
from fd_loader.tensor.pieces import storage_order


class CastOverflowError(LoaderError):
    """A value that its new type cannot hold."""

    piece: View | None = None
    """What was being filled."""


def check_cast(source: Array, out: Array) -> None:
    """Infinities and NaN that were stored pass. FP8 types that have no infinity overflow to NaN."""
    if out.dtype.kind in "iu":
        return _check_integers(source, out.dtype)
    largest = _largest(out.dtype)
    if largest is None or largest >= (_largest(source.dtype) or np.inf) or (finite := np.isfinite(out)).all():
        return
    if (lost := source[np.isfinite(source) & ~finite]).size:
        raise CastOverflowError(
            f"the value {lost[0]} overflows {out.dtype}, which ends at {largest:g}; use a type with a wider range"
        )


def _check_integers(source: Array, dtype: DType) -> None:
    if source.size and source.dtype.kind != "c" and not np.can_cast(source.dtype, dtype):
        limits = np.iinfo(dtype)
        for value in (source.min().item(), source.max().item()):
            if not limits.min - 1 < value < limits.max + 1:
                raise CastOverflowError(f"the value {value} overflows {dtype}; use a type with a wider range")


@cache
def _largest(dtype: DType) -> float | None:
    """None unless it is a float."""
    try:
        return float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
    except ValueError:
        return None


@contextmanager
def naming_overflows(named: Iterable[tuple[str, LazyTensor]]) -> Iterator[None]:
    """Threads fill pieces that have no names, so the name is looked for only once a piece has failed."""
    try:
        yield
    except CastOverflowError as error:
        if piece := error.piece:
            for name, view in chain(_delivered(piece, named), _stored(piece)):
                if view.nbytes and _is_part(piece, view):
                    raise LoaderError(f"{name}: {error}") from None
        raise


def _delivered(piece: View, named: Iterable[tuple[str, LazyTensor]]) -> Iterator[tuple[str, View]]:
    for name, tensor in named:
        yield from (
            (name, view) for view in tensor.views() if view.source is piece.source and view.dtype == piece.dtype
        )


def _stored(piece: View) -> Iterator[tuple[str, View]]:
    """A lone tensor is read without a name, but its file has one for it."""
    if isinstance(file := piece.source, File) and file.reader:
        yield from ((name, view) for name, view in file.reader(file.path).items() if isinstance(view, View))


def _is_part(piece: View, view: View) -> bool:
    ends = piece.offset, piece.offset + piece.extent - piece.stored.itemsize
    return all(_has_element_at(view, offset) for offset in ends)


def _has_element_at(view: View, offset: int) -> bool:
    """Extents do not tell: the tensors that were cut from the columns of one matrix interleave."""
    if (rest := offset - view.offset) < 0:
        return False
    for axis in storage_order(view):
        if stride := view.strides[axis]:
            rest -= min(rest // stride, view.shape[axis] - 1) * stride
    return not rest
