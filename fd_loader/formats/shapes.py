"""Limits on what a file may claim about its tensors."""

from __future__ import annotations

import math
import reprlib

from fd_loader.tensor.dtypes import DType
from fd_loader.tensor.lazy import Shape

MOST_TENSORS = 1_000_000
MOST_AXES = 16
MOST_FILES = 1 << 14


def checked_shape(claimed: object, dtype: DType) -> Shape:
    """A shape that NumPy can hold. Raises `ValueError`, for the caller to add the file's name."""
    if (
        not isinstance(claimed, list | tuple)
        or len(claimed) > MOST_AXES
        or not all(type(size) is int and size >= 0 for size in claimed)
        or math.prod(filter(None, claimed)) * dtype.itemsize >= 1 << 62
    ):
        raise ValueError(f"{reprlib.repr(claimed)} is not a shape of up to {MOST_AXES} axes")
    return tuple(claimed)
