"""Transposes and float conversions between windows of larger arrays, on the calling thread and without the GIL.

Arrays are 2-D with a contiguous last axis and any row stride. `source` and `out` must not overlap.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numba.core import types
from numpy.typing import NDArray

from fd_loader.kernels.simd.compiling import inline, kernel
from fd_loader.kernels.simd.floats import floats, overflows
from fd_loader.kernels.simd.matrices import LINE, Bits8, Bits16, Bits32, Matrix
from fd_loader.kernels.simd.vectors import Vector

_STREAMED_FROM = 1 << 20  # bytes; a larger result would not stay in the core's cache anyway
_RUN = 8  # cache lines
_CONVERT_LANES = 32
_BY_ITEMSIZE: dict[int, type[Matrix]] = {1: Bits8, 2: Bits16, 4: Bits32}


def transpose(source: NDArray[Any], out: NDArray[Any]) -> None:
    """Fill `out` [C, R] with the transpose of `source` [R, C], an array of the same dtype."""
    if out.shape != source.shape[::-1] or out.dtype != source.dtype:
        raise ValueError(f"cannot transpose {source.dtype} {source.shape} into {out.dtype} {out.shape}")
    _check_writable(out)
    items = _BY_ITEMSIZE.get(source.itemsize)
    side = LINE // source.itemsize
    if items is None or min(source.shape) < side:
        out[...] = source.T
        return
    window = items.of(out)
    in_lines = not (window.address % LINE or window.stride % LINE or window.columns % side)
    if in_lines and out.nbytes >= _STREAMED_FROM:
        strip = np.empty((side, (_RUN + 1) * side), out.dtype)  # a spare line spreads its rows over the cache's sets
        _transpose_lines(items.of(source), window, items.of(strip))
    else:
        _transpose(items.of(source), window, side)


def convert(source: NDArray[Any], out: NDArray[Any]) -> bool:
    """Fill `out` with `source`, rounded to nearest even. Each is bfloat16, float16 or float32.

    False if a finite value became infinite.
    """
    if out.shape != source.shape:
        raise ValueError(f"cannot convert shape {source.shape} into {out.shape}")
    _check_writable(out)
    return not _convert(floats(source), floats(out))


def _check_writable(out: NDArray[Any]) -> None:
    if not out.flags.writeable:
        raise ValueError("the output array is read-only")


@kernel
def _transpose(source: Matrix, out: Matrix, side: int) -> None:
    # A tile that would cross an edge moves inwards and overlaps its neighbour.
    for left in range(_line_start(source, side), source.columns, side):
        column = min(max(left, 0), source.columns - side)
        for top in range(_line_start(out, side), source.rows, side):
            row = min(max(top, 0), source.rows - side)
            _transpose_tile(source, row, column, out, column, row)


@kernel
def _transpose_lines(source: Matrix, out: Matrix, strip: Matrix) -> None:
    """For an `out` of whole cache lines, which need not be read before they are written.

    Memory takes single lines at a third of its speed when they lie a power of two apart, as the rows of weights do.
    So a run of tiles is gathered in `strip`, and written row by row.
    """
    side = strip.rows
    for left in range(_line_start(source, side), source.columns, side):
        column = min(max(left, 0), source.columns - side)
        for top in range(0, source.rows, _RUN * side):
            height = min(_RUN * side, source.rows - top)
            for step in range(0, height, side):
                _transpose_tile(source, top + step, column, strip, 0, step)
            for index in range(side):
                for step in range(0, height, side):
                    _stream_line(strip, index, step, out, column + index, top + step)
    _fence(out)


@kernel
def _line_start(matrix: Matrix, side: int) -> int:
    """The column, zero or negative, from which tiles cover whole cache lines, if all rows agree on one."""
    return 0 if matrix.stride % LINE else -int(matrix.address % LINE * side // LINE)


@inline()
def _transpose_tile(source: Matrix, row: Vector, column: Vector, out: Matrix, top: Vector, left: Vector) -> None:
    for index, line in _transposed_tile(source, row, column):
        out.store(top + index, left, line)


@inline()
def _stream_line(source: Matrix, row: Vector, column: Vector, out: Matrix, top: Vector, left: Vector) -> None:
    out.stream(top, left, source.load(row, column, LINE // source.storage.itemsize))


_fence = inline()(Matrix.fence)


def _transposed_tile(source: Matrix, row: Vector, column: Vector) -> Iterator[tuple[int, Vector]]:
    """The numbered columns of a square whose rows are a cache line long."""
    # A tile is 4 by 4 squares with rows of 16 bytes. Shuffles within 16 bytes are cheap on every CPU, so each square
    # is transposed where it is, and then the squares' rows move whole.
    side = LINE // source.storage.itemsize
    square = side // 4
    lanes = np.arange(2 * side)  # of two lines
    zip_items = lanes.reshape(2, 4, 2, square // 2).transpose(2, 1, 3, 0).reshape(2, side)
    zip_squares = lanes.reshape(2, 2, 2, square).transpose(1, 2, 0, 3).reshape(2, side)
    bands = [
        _zip_rounds([source.load(row + top + index, column, side) for index in range(square)], zip_items)
        for top in range(0, side, square)
    ]
    for index in range(square):
        for band, line in enumerate(_zip_rounds([lines[index] for lines in bands], zip_squares)):
            yield band * square + index, line


def _zip_rounds(lines: list[Vector], halves: NDArray[Any]) -> list[Vector]:
    """Transpose n lines in log2(n) perfect shuffles. `halves` are the two lane orders that interleave a pair."""
    middle = len(lines) // 2
    for _ in range(middle.bit_length()):
        lines = [lines[index].shuffle(half, lines[middle + index]) for index in range(middle) for half in halves]
    return lines


@kernel
def _convert(source: Matrix, out: Matrix) -> bool:
    overflowed = False
    for row in range(source.rows):
        for column in range(0, source.columns, _CONVERT_LANES):
            overflowed |= _convert_span(source, out, row, column)
    return overflowed


@inline(types.boolean)
def _convert_span(source: Matrix, out: Matrix, row: Vector, column: Vector) -> Vector:
    values = source.load(row, column, _CONVERT_LANES, ragged=True)
    out.store(row, column, values, ragged=True)
    return overflows(values, out).any()
