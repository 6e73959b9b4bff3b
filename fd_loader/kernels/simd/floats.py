"""Matrices of narrow floats, whose items are float32 in registers."""

# Numba's code generation helpers have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
from numba.core import types
from numba.core.registry import cpu_target
from numpy.typing import NDArray

from fd_loader.kernels.simd.compiling import inline, kernel
from fd_loader.kernels.simd.matrices import Bits16, Matrix
from fd_loader.kernels.simd.vectors import Vector

_MAGNITUDE_LANES = 128


class Float32(Matrix):
    storage = np.dtype(np.float32)


class Float16(Bits16):
    @staticmethod
    def decode(bits: Vector) -> Vector:
        if _has_float16_instructions():
            return bits.view(np.float16).astype(np.float32)
        wide = bits.astype(np.uint32)
        magnitude = ((wide & 0x7FFF) << 13).view(np.float32) * 2.0 ** (127 - 15)
        finite = magnitude.view(np.uint32)
        return ((magnitude < 2.0**16).select(finite, finite | 0x7F800000) | (wide & 0x8000) << 16).view(np.float32)

    @staticmethod
    def encode(values: Vector) -> Vector:
        if _has_float16_instructions():
            return values.astype(np.float16).view(np.uint16)
        capped = abs(values).minimum(2.0**16).with_sign_of(values)  # 2**16 has the bits of infinity
        return _not_nan(values).select(narrow_float(capped, exponent=5, fraction=10), 0x7E00).astype(np.uint16)


class BFloat16(Bits16):
    @staticmethod
    def decode(bits: Vector) -> Vector:
        return (bits.astype(np.uint32) << 16).view(np.float32)

    @staticmethod
    def encode(values: Vector) -> Vector:
        bits = values.view(np.uint32)
        quiet_nan = (bits >> 16) & 0x8000 | 0x7FC0  # rounding a NaN could carry into the sign, or leave an infinity
        return _not_nan(values).select(_shift_rounding(bits, 16), quiet_nan).astype(np.uint16)

    @classmethod
    def round(cls, values: Vector) -> Vector:
        return (_shift_rounding(values.view(np.uint32), 16) << 16).view(np.float32)


_FLOAT_FORMATS: dict[np.dtype[Any], type[Matrix]] = {
    np.dtype(ml_dtypes.bfloat16): BFloat16,
    np.dtype(np.float16): Float16,
    np.dtype(np.float32): Float32,
}

# As the bits of a float32: half-way from each format's largest value to the next power of two.
_ROUNDED_TO_INFINITY: dict[type[Matrix], int] = {BFloat16: 0x7F7F8000, Float16: 0x477FF000}
_INFINITY = 0x7F800000


def floats(array: NDArray[Any]) -> Matrix:
    """Describe a 2-D array of bfloat16, float16 or float32, whose items are loaded and stored as float32."""
    if array.dtype not in _FLOAT_FORMATS:
        raise TypeError(f"expected bfloat16, float16 or float32, got {array.dtype}")
    return _FLOAT_FORMATS[array.dtype].of(array)


def overflows(values: Vector, out: Matrix) -> Vector:
    """A mask of the values that are finite, and would not be in `out`."""
    least = _ROUNDED_TO_INFINITY.get(type(out), _INFINITY)
    return abs(values).view(np.uint32) - least < _INFINITY - least  # smaller magnitudes wrap around


def narrow_float(values: Vector, exponent: int, fraction: int) -> Vector:
    """Round float32 to nearest even in a format with fields of these widths, whose range it must not exceed.

    The result is in the low bits of uint32 lanes; the bits above are arbitrary.
    """
    bias = (1 << exponent - 1) - 1
    smallest_normal = 2.0 ** (1 - bias)
    magnitude = abs(values)
    normal = _shift_rounding(magnitude.view(np.uint32) - ((127 - bias) << 23), 23 - fraction)
    # At the size of this sum, float32 is spaced as the subnormals are, so the addition does the rounding.
    subnormal = (magnitude + smallest_normal * 2 ** (23 - fraction)).view(np.uint32)
    sign = (values.view(np.uint32) >> 31) << exponent + fraction
    return (magnitude < smallest_normal).select(subnormal, normal) | sign


def _not_nan(values: Vector) -> Vector:
    return abs(values).view(np.uint32) < 0x7F800001


def _has_float16_instructions() -> bool:
    """Without them LLVM calls library routines that Numba does not link, and the process crashes."""
    triple, _, features = cpu_target.target_context.codegen().magic_tuple()
    return triple.startswith(("aarch64", "arm64")) or "+f16c" in features


def _shift_rounding(bits: Vector, places: int) -> Vector:
    """`bits >> places`, rounded to nearest even."""
    return (bits + ((1 << places - 1) - 1) + ((bits >> places) & 1)) >> places


@kernel
def largest_magnitude(matrix: Matrix, rows: range, columns: range) -> np.float32:
    """Of 16-bit floats; NaN if there is one. `columns` ends with the row or spans a multiple of 128."""
    # Without their signs, floats order as their bits do, with NaN above infinity.
    bits = np.uint16(0)
    for row in rows:
        for column in range(columns.start, columns.stop, _MAGNITUDE_LANES):
            bits = max(bits, _largest_magnitude_bits(matrix, row, column))
    return np.float32(_decode(matrix, bits))


@inline(types.uint16)
def _largest_magnitude_bits(matrix: Matrix, row: Vector, column: Vector) -> Vector:
    return (matrix.load_bits(row, column, _MAGNITUDE_LANES, ragged=True) & 0x7FFF).reduce("max")


@inline(types.float32)
def _decode(matrix: Matrix, bits: Vector) -> Vector:
    return matrix.decode(bits)
