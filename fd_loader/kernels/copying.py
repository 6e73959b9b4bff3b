"""Copying between arrays whatever their strides and types. A cast that overflows is refused."""

from __future__ import annotations

import sys
from functools import cache
from importlib import import_module
from typing import Any

import ml_dtypes
import numpy as np

from fd_loader.errors import LoaderError
from fd_loader.host.forks import postponing_forks
from fd_loader.host.memory import Array
from fd_loader.tensor.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from fd_loader.tensor.lazy import View

_KERNELS_FROM = 1 << 15  # elements of a matrix
_left_to_numpy = 1 << 23  # elements; NumPy is through with these long before Numba would be imported
_CONVERTIBLE = (BFLOAT16, FLOAT16, FLOAT32)


@cache
def compiled(module: str) -> Any:
    """One of this package's Numba modules, on first use."""
    with postponing_forks:  # which also keeps two threads from starting Numba's import at once, and breaking it
        return import_module(f"fd_loader.kernels.{module}")


def copy(source: Array, out: Array) -> None:
    """`out[...] = source`, unless a cast overflows."""
    if source.size >= _KERNELS_FROM and _copy_with_kernels(source, out):
        return
    if source.dtype == out.dtype:
        out[...] = source
        return
    with np.errstate(over="ignore", invalid="ignore"):
        out[...] = source
        check_cast(source, out)


def _copy_with_kernels(source: Array, out: Array) -> bool:
    """False if NumPy is to do the copy, or to do it again and find the value that overflowed."""
    cast = source.dtype != out.dtype
    if source.itemsize > 4 or (cast and not (source.dtype in _CONVERTIBLE and out.dtype in _CONVERTIBLE)):
        return False
    read_along, write_along = _dense_axis(source), _dense_axis(out)
    if read_along is None or write_along is None or (read_along == write_along and not cast):
        return False

    # Both arrays as stacks of matrices, in which the rows of `out` are dense.
    inner = [write_along] if read_along == write_along else [read_along, write_along]
    order = sorted((axis for axis in range(out.ndim) if axis not in inner), key=out.shape.__getitem__) + inner
    source, out = np.atleast_2d(source.transpose(order), out.transpose(order))
    if out.shape[-2] * out.shape[-1] < _KERNELS_FROM // 8:
        return False

    global _left_to_numpy
    _left_to_numpy -= out.size
    if _left_to_numpy > 0 and "numba" not in sys.modules:
        return False
    kernels = compiled("matrix_copies")
    for index in np.ndindex(out.shape[:-2]):
        matrix, window = source[index], out[index]
        if read_along == write_along:
            if not kernels.convert(matrix, window):
                return False
        elif cast:
            converted = np.empty(matrix.T.shape, out.dtype)
            if not kernels.convert(matrix.T, converted):
                return False
            kernels.transpose(converted, window)
        else:
            kernels.transpose(matrix.T, window)
    return True


def _dense_axis(array: Array) -> int | None:
    for axis, stride in enumerate(array.strides):
        if stride == array.itemsize and array.shape[axis] > 1:
            return axis
    return None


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
