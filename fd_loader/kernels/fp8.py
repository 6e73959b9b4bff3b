"""FP8 (e4m3) quantization, byte for byte as FastDeploy does it.

Each function takes a C-contiguous `weight` [N, K] of bfloat16 or float16, and fills `codes` (float8_e4m3fn [N, K]) and
float32 `scales` on the calling thread, without the GIL. The caller checks shapes. The result is False if a weight is
not finite, and the outputs are then incomplete.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_loader.kernels.simd.compiling import inline, kernel
from fd_loader.kernels.simd.floats import floats, largest_magnitude, narrow_float
from fd_loader.kernels.simd.matrices import Bits8, Matrix
from fd_loader.kernels.simd.vectors import Vector

_BLOCK = 128
_LANES = 64
_ONE = np.float32(1)
_FP8_MAX = np.float32(448)
_FLOAT32_MAX = np.finfo(np.float32).max
_CHANNEL_FLOOR = np.float32(1e-4)


def block_wise(weight: NDArray[Any], codes: NDArray[Any], scales: NDArray[Any]) -> bool:
    """`block_wise_fp8`: one scale per block of 128 by 128, in `scales` [ceil(N/128), ceil(K/128)]."""
    return _quantize_blocks(floats(weight), _Float8.of(codes), scales)


def per_channel(weight: NDArray[Any], codes: NDArray[Any], scales: NDArray[Any]) -> bool:
    """`wfp8afp8`: one scale per output channel, in `scales` [N, 1]."""
    return _quantize_channels(floats(weight), _Float8.of(codes), scales)


class _Float8(Bits8):
    """Takes magnitudes up to 464, the last to round to 448. Scaling overshoots 448 by far less, so nothing clamps."""

    @staticmethod
    def encode(values: Vector) -> Vector:
        return narrow_float(values, exponent=4, fraction=3).astype(np.uint8)


@kernel
def _quantize_blocks(weight: Matrix, codes: Matrix, scales: NDArray[np.float32]) -> bool:
    for top in range(0, weight.rows, _BLOCK):
        rows = range(top, min(top + _BLOCK, weight.rows))
        for left in range(0, weight.columns, _BLOCK):
            right = min(left + _BLOCK, weight.columns)
            largest = largest_magnitude(weight, rows, range(left, right))
            if not np.isfinite(largest):
                return False
            multiplier = min(_FP8_MAX / largest, _FLOAT32_MAX) if largest else _ONE
            scales[top // _BLOCK, left // _BLOCK] = _ONE / multiplier
            for row in rows:
                for column in range(left, right, _LANES):
                    _store_product(weight, codes, row, column, multiplier)
    return True


@kernel
def _quantize_channels(weight: Matrix, codes: Matrix, scales: NDArray[np.float32]) -> bool:
    for row in range(weight.rows):
        largest = largest_magnitude(weight, range(row, row + 1), range(weight.columns))
        if not np.isfinite(largest):
            return False
        scale = max(largest, _CHANNEL_FLOOR) * (_ONE / _FP8_MAX)  # how Paddle divides a tensor by a number
        scales[row, 0] = scale
        for column in range(0, weight.columns, _LANES):
            _store_quotient(weight, codes, row, column, scale)
    return True


@inline()
def _store_product(weight: Matrix, codes: Matrix, row: Vector, column: Vector, multiplier: Vector) -> None:
    codes.store(row, column, weight.load(row, column, _LANES, ragged=True) * multiplier, ragged=True)


@inline()
def _store_quotient(weight: Matrix, codes: Matrix, row: Vector, column: Vector, scale: Vector) -> None:
    codes.store(row, column, weight.load(row, column, _LANES, ragged=True) / scale, ragged=True)
