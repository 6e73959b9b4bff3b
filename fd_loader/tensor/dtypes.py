"""Element types, as NumPy dtypes."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np

from fd_loader.errors import LoaderError

DType = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FP8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
E8M0: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
BYTE: DType = np.dtype(np.uint8)

FLOATS: dict[str, DType] = {dtype.name: dtype for dtype in (BFLOAT16, FLOAT16, FLOAT32, np.dtype(np.float64))}
"""The types of unquantized weights. FP8 is not among them: it means nothing without its scales."""


def float_dtype(spec: object) -> DType:
    """The dtype that a name, a NumPy type or a Paddle dtype stands for."""
    name = np.dtype(spec).name if isinstance(spec, type) else str(spec).removeprefix("paddle.")
    if name not in FLOATS:
        raise LoaderError(f"weights cannot be cast to {name!r}; choose from {', '.join(FLOATS)}")
    return FLOATS[name]
