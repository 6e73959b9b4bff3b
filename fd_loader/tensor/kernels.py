"""Transposes and float conversions between windows of larger arrays, on the calling thread and without the GIL.

Arrays are 2-D with a contiguous last axis and any row stride. `source` and `out` must not overlap.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_loader.tensor.simd import Bits8, Bits16, Bits32, Matrix, Vector, floats, inline, kernel

_LINE = 64  # bytes in a cache line, and in each row of a transposed tile
_CONVERT_LANES = 32
_BY_ITEMSIZE: dict[int, type[Matrix]] = {1: Bits8, 2: Bits16, 4: Bits32}


def transpose(source: NDArray[Any], out: NDArray[Any]) -> None:
    """Fill `out` [C, R] with the transpose of `source` [R, C], an array of the same dtype."""
    if out.shape != source.shape[::-1] or out.dtype != source.dtype:
        raise ValueError(f"cannot transpose {source.dtype} {source.shape} into {out.dtype} {out.shape}")
    _check_writable(out)
    items = _BY_ITEMSIZE.get(source.itemsize)
    side = _LINE // source.itemsize
    if items is None or min(source.shape) < side:
        out[...] = source.T
    else:
        _transpose(items.of(source), items.of(out), side)


def convert(source: NDArray[Any], out: NDArray[Any]) -> None:
    """Fill `out` with `source`, rounded to nearest even. Each is bfloat16, float16 or float32."""
    if out.shape != source.shape:
        raise ValueError(f"cannot convert shape {source.shape} into {out.shape}")
    _check_writable(out)
    _convert(floats(source), floats(out))


def _check_writable(out: NDArray[Any]) -> None:
    if not out.flags.writeable:
        raise ValueError("the output array is read-only")


@kernel
def _transpose(source: Matrix, out: Matrix, side: int) -> None:
    # At a ragged edge the last tile steps back and overlaps its neighbour.
    for column in range(0, source.columns, side):
        for row in range(0, source.rows, side):
            _transpose_tile(source, out, min(row, source.rows - side), min(column, source.columns - side))


@inline()
def _transpose_tile(source: Matrix, out: Matrix, row: Vector, column: Vector) -> None:
    side = _LINE // source.storage.itemsize
    lines = [source.load(row + index, column, side) for index in range(side)]
    halves = np.arange(2 * side).reshape(2, side).T.reshape(2, side)
    for _ in range(side.bit_length() - 1):
        lines = [a.shuffle(half, b) for a, b in zip(lines, lines[side // 2 :]) for half in halves]
    for index, line in enumerate(lines):
        out.prefetch(column + (index + side), row)
        out.store(column + index, row, line)


@kernel
def _convert(source: Matrix, out: Matrix) -> None:
    for row in range(source.rows):
        for column in range(0, source.columns, _CONVERT_LANES):
            _convert_span(source, out, row, column)


@inline()
def _convert_span(source: Matrix, out: Matrix, row: Vector, column: Vector) -> None:
    out.store(row, column, source.load(row, column, _CONVERT_LANES, ragged=True), ragged=True)
