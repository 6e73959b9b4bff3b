"""Memory that vectors are loaded from and stored to."""

# Numba's code generation helpers have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import NDArray

from fd_loader.kernels.simd.vectors import Vector, llvm_type

LINE = 64
"""The bytes of a cache line."""


class _Window(NamedTuple):
    # Integers in Python and in kernels, scalar `Vector`s in inline functions.
    address: Any
    stride: Any
    rows: Any
    columns: Any


class Matrix(_Window):
    """Borrowed memory with contiguous rows. A subclass is an item format.

    Kernels are compiled once per format, whatever an array's strides, alignment and flags. Nothing checks bounds, but
    a `ragged` access may run past the end of its row: a load gives zeros there, and a store drops the excess.
    """

    storage: np.dtype[Any]

    @classmethod
    def of(cls, array: NDArray[Any]) -> Matrix:
        """Describe a 2-D array, which the caller keeps alive."""
        rows, columns = array.shape
        stride, step = array.strides
        if step != array.itemsize and columns > 1 and rows:
            raise ValueError(f"rows must be contiguous, got shape {array.shape} with strides {array.strides}")
        return cls(array.ctypes.data, stride, rows, columns)

    @staticmethod
    def decode(bits: Vector) -> Vector:
        return bits

    @staticmethod
    def encode(values: Vector) -> Vector:
        return values

    @classmethod
    def round(cls, values: Vector) -> Vector:
        """Finite `values` as they would be after a store and a load."""
        return cls.decode(cls.encode(values))

    def load_bits(self, row: Vector, column: Vector, lanes: int, *, ragged: bool = False) -> Vector:
        builder, kind = row.builder, llvm_type(self.storage, lanes)
        pointer = self._pointer(row, column, kind)
        if not ragged:
            return Vector(builder, builder.load(pointer, align=1), self.storage)
        padded, result = (cgutils.alloca_once(builder, kind) for _ in range(2))
        with builder.if_else((self.columns - column < lanes).value, likely=False) as (partial, whole):
            with partial:
                builder.store(kind(None), padded)
                self._copy_rest(column, padded, pointer)
                builder.store(builder.load(padded), result)
            with whole:
                builder.store(builder.load(pointer, align=1), result)
        return Vector(builder, builder.load(result), self.storage)

    def load(self, row: Vector, column: Vector, lanes: int, *, ragged: bool = False) -> Vector:
        return self.decode(self.load_bits(row, column, lanes, ragged=ragged))

    def store(self, row: Vector, column: Vector, values: Vector, *, ragged: bool = False) -> None:
        builder, bits = row.builder, self.encode(values)
        pointer = self._pointer(row, column, bits.value.type)
        if not ragged:
            builder.store(bits.value, pointer, align=1)
            return
        with builder.if_else((self.columns - column < bits.lanes).value, likely=False) as (partial, whole):
            with partial:
                self._copy_rest(column, pointer, cgutils.alloca_once_value(builder, bits.value))
            with whole:
                builder.store(bits.value, pointer, align=1)

    def stream(self, row: Vector, column: Vector, values: Vector) -> None:
        """Store a whole, aligned line without fetching it into the cache first. Other cores see it after a `fence`."""
        builder, bits = row.builder, self.encode(values)
        store = builder.store(bits.value, self._pointer(row, column, bits.value.type), align=LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([cgutils.int32_t(1)]))

    def fence(self) -> None:
        self.address.builder.fence("seq_cst")

    def _pointer(self, row: Vector, column: Vector, kind: ir.Type) -> ir.Value:
        address = self.address + row * self.stride + column * self.storage.itemsize
        return row.builder.inttoptr(address.value, kind.as_pointer())

    def _copy_rest(self, column: Vector, to: ir.Value, source: ir.Value) -> None:
        cgutils.raw_memcpy(column.builder, to, source, (self.columns - column).value, self.storage.itemsize)


class Bits8(Matrix):
    storage = np.dtype(np.uint8)


class Bits16(Matrix):
    storage = np.dtype(np.uint16)


class Bits32(Matrix):
    storage = np.dtype(np.uint32)
