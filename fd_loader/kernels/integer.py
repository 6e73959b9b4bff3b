"""Weight-only integer quantization, byte for byte as FastDeploy does it on a GPU.

Each function takes a C-contiguous `weight` [N, K] of bfloat16 or float16, with K a multiple of 64, and fills `codes`
and `scales` (of the weight's dtype) on the calling thread, without the GIL. The caller checks shapes. The result is
False if a weight is not finite, and the outputs are then incomplete. Where a scale is zero because its weights are,
the codes mean zero.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from fd_loader.kernels.simd.compiling import inline, kernel
from fd_loader.kernels.simd.floats import floats, largest_magnitude
from fd_loader.kernels.simd.matrices import Bits8, Matrix
from fd_loader.kernels.simd.vectors import Vector

_TILE = 64  # inputs quantized at a time, and the unit of Paddle's interleaving
_BELOW_HALF = float(np.nextafter(np.float32(0.5), np.float32(0)))
_ROUNDER = 1.5 * 2**23  # adding it to a small float32 leaves the nearest even integer in the sum's low bits


def wint8(weight: NDArray[Any], codes: NDArray[Any], scales: NDArray[Any]) -> bool:
    """Per channel, interleaved for sm75 to sm90: `codes` int8 [N, K], `scales` [N]. N is even."""
    return _interleaved(weight, _Codes8, codes, scales)


def wint4(weight: NDArray[Any], codes: NDArray[Any], scales: NDArray[Any]) -> bool:
    """Per channel, interleaved for sm75 to sm90: `codes` int8 [N/2, K], `scales` [N]. N is a multiple of 4."""
    return _interleaved(weight, _Codes4, codes, scales)


def machete(weight: NDArray[Any], codes: NDArray[Any], scales: NDArray[Any]) -> bool:
    """Per group of 64 or 128 inputs: `codes` int32 [N, K/8] (4 bits) or [N, K/4] (8 bits), `scales` [N, K/group]."""
    inputs = weight.shape[1]
    group = inputs // scales.shape[1]
    if group not in (_TILE, 2 * _TILE):
        raise ValueError(f"Machete's groups hold 64 or 128 inputs, got {scales.shape[1]} scales for {inputs} inputs")
    width = _Codes4 if 8 * codes.shape[1] == inputs else _Codes8
    return _quantize_groups(floats(weight), width.of(codes.view(np.uint8)), floats(scales), group)


class _Codes(Bits8):
    """Bytes that hold signed codes, raised by `bound` + 1 to make them unsigned."""

    per_byte: int
    bound: int
    order: NDArray[Any]  # of a tile's inputs, in Paddle's interleaving

    @classmethod
    def encode(cls, values: Vector) -> Vector:
        raised = values.astype(np.uint8) + (cls.bound + 1)
        if cls.per_byte == 1:
            return raised
        pairs = raised.view(np.uint16)
        return (pairs | pairs >> 4).astype(np.uint8)


class _Codes8(_Codes):
    per_byte = 1
    bound = 127
    order = np.arange(_TILE).reshape(4, 2, 8).transpose(0, 2, 1).ravel()


class _Codes4(_Codes):
    per_byte = 2
    bound = 7
    order = np.arange(_TILE).reshape(2, 4, 8).transpose(0, 2, 1).ravel()


def _interleaved(weight: NDArray[Any], width: type[_Codes], codes: NDArray[Any], scales: NDArray[Any]) -> bool:
    # Consecutive channels (2 of 8 bits, 4 of 4 bits) share a row of 2K bytes, in which their tiles take turns.
    shared_rows = codes.reshape(-1, 2 * weight.shape[1])
    return _quantize_channels(floats(weight), width.of(shared_rows), floats(scales[:, None]))


@kernel
def _quantize_channels(weight: Matrix, codes: Matrix, scales: Matrix) -> bool:
    for row in range(weight.rows):
        largest = largest_magnitude(weight, range(row, row + 1), range(weight.columns))
        if not np.isfinite(largest):
            return False
        _store_channel_scale(codes, scales, row, largest)
        for column in range(0, weight.columns, _TILE):
            _quantize_channel_tile(weight, codes, row, column, largest)
    return True


@inline()
def _store_channel_scale(codes: _Codes, scales: Matrix, row: Vector, largest: Vector) -> None:
    scales.store(row, row.broadcast(0), largest / codes.bound)


@inline()
def _quantize_channel_tile(weight: Matrix, codes: _Codes, row: Vector, column: Vector, largest: Vector) -> None:
    scaled = weight.load(row, column, _TILE) / _divisor(largest) * codes.bound
    # Half away from zero. Adding a whole 0.5 would carry the float just below 0.5 up to 1.
    rounded = (scaled + scaled.broadcast(_BELOW_HALF).with_sign_of(scaled)).astype(np.int32)
    sharing = 2 * codes.per_byte
    position = column * 2 + row % sharing * (_TILE // codes.per_byte)
    codes.store(row // sharing, position, rounded.astype(np.int8).shuffle(codes.order))


@kernel
def _quantize_groups(weight: Matrix, codes: Matrix, scales: Matrix, group: int) -> bool:
    for row in range(weight.rows):
        # A row's scales come first, so that no tile waits for the long chain of operations behind its own.
        for index in range(scales.columns):
            if not np.isfinite(_store_group_scale(weight, codes, scales, row, index, group)):
                return False
        for index in range(scales.columns):
            for column in range(index * group, (index + 1) * group, _TILE):
                _quantize_group_tile(weight, codes, scales, row, index, column)
    return True


@inline(types.float32)
def _store_group_scale(
    weight: Matrix, codes: _Codes, scales: Matrix, row: Vector, index: Vector, group: Vector
) -> Vector:
    """Also returns the scale, which is finite only if the group's weights are."""
    first, last = (  # the same tile twice in a group of 64
        _flip_negatives(weight.load_bits(row, column, _TILE)) for column in (index * group, (index + 1) * group - _TILE)
    )
    highest = weight.decode(_flip_negatives(first.maximum(last).reduce("max")).view(np.uint16))
    lowest = weight.decode(_flip_negatives(first.minimum(last).reduce("min")).view(np.uint16))
    above, below = abs(highest / codes.bound), abs(lowest / (codes.bound + 1))
    scale = above.view(np.uint32).maximum(below.view(np.uint32)).view(np.float32)  # compared as bits, to keep a NaN
    scales.store(row, index, scale)
    return scale


@inline()
def _quantize_group_tile(
    weight: Matrix, codes: _Codes, scales: Matrix, row: Vector, index: Vector, column: Vector
) -> None:
    quotient = weight.load(row, column, _TILE) / _divisor(scales.load(row, index, 1))
    quotient = weight.round(quotient)  # FastDeploy divides in the weight's dtype
    clamped = quotient.maximum(-codes.bound - 1).minimum(codes.bound)
    codes.store(row, column // codes.per_byte, (clamped + _ROUNDER).view(np.int32))


def _flip_negatives(bits: Vector) -> Vector:
    """Map 16-bit floats to signed integers of the same order, or back."""
    signed = bits.view(np.int16)
    return signed ^ (signed >> 15) & 0x7FFF


def _divisor(magnitude: Vector) -> Vector:
    return (magnitude.broadcast(0) < magnitude).select(magnitude, 1)
