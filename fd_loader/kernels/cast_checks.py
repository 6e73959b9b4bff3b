"""Refusing a cast to a type that cannot hold a value."""

from __future__ import annotations

from functools import cache

import ml_dtypes
import numpy as np

from fd_loader.errors import LoaderError
from fd_loader.host.memory import Array
from fd_loader.tensor.dtypes import DType
from fd_loader.tensor.lazy import View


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
