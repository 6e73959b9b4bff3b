"""Explicit vector code for Numba, over generic LLVM vectors that lower to AVX-512, AVX2 or NEON.

A `kernel` is an ordinary Numba function and holds the loops. Its vector steps are `inline` functions: these run once,
while the kernel compiles, and every operation on a `Vector` emits an instruction. No float operation is fused or
reordered, so results equal NumPy's bit for bit.
"""

# Numba's code generation helpers have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import pkgutil
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import ml_dtypes
import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.caching import FunctionCache
from numba.core.registry import cpu_target
from numba.extending import intrinsic
from numpy.typing import DTypeLike, NDArray

Function = TypeVar("Function", bound=Callable[..., Any])

_MAGNITUDE_LANES = 128
_INT32 = ir.IntType(32)
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType()}
_REVISION = zlib.crc32(pkgutil.get_data(__name__, "simd.py") or b"")


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """Numba's own lets a full disk or a damaged entry fail the call, although compiling would serve."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            return super().load_overload(signature, context)
        except Exception:  # unpickling raises almost anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


def kernel(function: Function) -> Function:
    """Compile on first use, to run without the GIL, and keep the result on disk if there is a writable place."""
    # Numba watches only the kernel's own file. The name of its cache entry has to stand for the code inlined from here.
    function.__qualname__ += f"_{_REVISION:08x}"
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # no place is writable
        dispatcher._cache = _OptionalCache(function)
    return cast(Function, dispatcher)


def inline(returns: types.Type = types.void) -> Callable[[Callable[..., Vector | None]], Callable[..., Any]]:
    """Make a function of `Vector`s and `Matrix`es callable from kernels, which pass numbers and `Matrix`es."""

    def decorate(step: Callable[..., Vector | None]) -> Callable[..., Any]:
        def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> ir.Value:
            result = step(*_unpack(builder, signature.args[0], arguments[0]))
            return context.get_dummy_value() if result is None else result.value

        def resolve(context: Any, *arguments: types.Type) -> Any:
            return returns(types.StarArgTuple.from_types([types.unliteral(kind) for kind in arguments])), emit

        return cast(Callable[..., Any], intrinsic(resolve))

    return decorate


def _unpack(builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Any:
    """An argument of a Numba type as a `Vector`, a `Matrix` or a list of those."""
    if isinstance(kind, types.Number):
        return Vector(builder, value, np.dtype(kind.name))
    fields = [_unpack(builder, field, builder.extract_value(value, index)) for index, field in enumerate(kind)]
    return kind.instance_class(*fields) if hasattr(kind, "instance_class") else fields


def _llvm_type(dtype: DTypeLike, lanes: int) -> ir.Type:
    dtype = np.dtype(dtype)
    item = _FLOATS[dtype.itemsize] if dtype.kind == "f" else ir.IntType(8 * dtype.itemsize)
    return item if lanes == 1 else ir.VectorType(item, lanes)


def _operator(**instructions: str) -> Callable[[Vector, Vector | float], Vector]:
    """A binary operator, from its instruction for each kind of dtype: signed `i`, unsigned `u` and float `f`."""

    def apply(self: Vector, other: Vector | float) -> Vector:
        emit = getattr(self.builder, instructions[self.dtype.kind])
        return self._with(emit(self.value, self.broadcast(other).value))

    return apply


@dataclass(frozen=True)
class Vector:
    """Numbers of one dtype in registers; a scalar has one lane. Right-hand operands are broadcast."""

    builder: ir.IRBuilder
    value: ir.Value
    dtype: np.dtype[Any]

    __add__ = _operator(i="add", u="add", f="fadd")
    __sub__ = _operator(i="sub", u="sub", f="fsub")
    __mul__ = _operator(i="mul", u="mul", f="fmul")
    __truediv__ = _operator(f="fdiv")
    __floordiv__ = _operator(i="sdiv", u="udiv")
    __mod__ = _operator(i="srem", u="urem")
    __and__ = _operator(i="and_", u="and_")
    __or__ = _operator(i="or_", u="or_")
    __xor__ = _operator(i="xor", u="xor")
    __lshift__ = _operator(i="shl", u="shl")
    __rshift__ = _operator(i="ashr", u="lshr")

    @property
    def lanes(self) -> int:
        return getattr(self.value.type, "count", 1)

    def __lt__(self, other: Vector | float) -> Vector:
        """A mask for `select`; false where either side is NaN."""
        compare = {"i": "icmp_signed", "u": "icmp_unsigned", "f": "fcmp_ordered"}[self.dtype.kind]
        return self._with(getattr(self.builder, compare)("<", self.value, self.broadcast(other).value), bool)

    def __abs__(self) -> Vector:
        return self._call("fabs", self.value.type, self)

    def select(self, if_true: Vector, if_false: Vector | float) -> Vector:
        return if_true._with(self.builder.select(self.value, if_true.value, if_true.broadcast(if_false).value))

    def minimum(self, other: Vector | float) -> Vector:
        return (self < other).select(self, other)

    def maximum(self, other: Vector | float) -> Vector:
        return (self.broadcast(other) < self).select(self, other)

    def with_sign_of(self, other: Vector) -> Vector:
        return self._call("copysign", self.value.type, self, other)

    def reduce(self, operation: str) -> Vector:
        """The "min" or "max" of integer lanes."""
        sign = "s" if self.dtype.kind == "i" else "u"
        return self._call(f"vector.reduce.{sign}{operation}", self.value.type.element, self)

    def view(self, dtype: DTypeLike) -> Vector:
        lanes = self.lanes * self.dtype.itemsize // np.dtype(dtype).itemsize
        return self._with(self.builder.bitcast(self.value, _llvm_type(dtype, lanes)), dtype)

    def astype(self, dtype: DTypeLike) -> Vector:
        """Convert as C does. Integers do not convert to floats, and only unsigned ones widen."""
        dtype = np.dtype(dtype)
        widens = dtype.itemsize > self.dtype.itemsize
        if self.dtype.kind != "f":
            emit = self.builder.zext if widens else self.builder.trunc
        elif dtype.kind == "f":
            emit = self.builder.fpext if widens else self.builder.fptrunc
        else:
            emit = self.builder.fptosi
        return self._with(emit(self.value, _llvm_type(dtype, self.lanes)), dtype)

    def shuffle(self, order: Iterable[int], other: Vector | None = None) -> Vector:
        """Pick lanes by index; those of `other` are numbered after this vector's."""
        indices = [int(index) for index in order]
        mask = ir.Constant(ir.VectorType(_INT32, len(indices)), indices)
        return self._with(self.builder.shuffle_vector(self.value, (other or self).value, mask))

    def broadcast(self, other: Vector | float) -> Vector:
        """`other` in as many lanes as this vector has. A Python number also takes this vector's dtype."""
        if not isinstance(other, Vector):
            other = self._with(_llvm_type(self.dtype, 1)(other))
        if other.lanes == self.lanes:
            return other
        single = self.builder.insert_element(ir.VectorType(other.value.type, 1)(None), other.value, _INT32(0))
        return other._with(single).shuffle([0] * self.lanes)

    def _with(self, value: ir.Value, dtype: DTypeLike | None = None) -> Vector:
        return Vector(self.builder, value, self.dtype if dtype is None else np.dtype(dtype))

    def _call(self, name: str, returns: ir.Type, *operands: Vector) -> Vector:
        overload = (f"v{self.lanes}" if self.lanes > 1 else "") + _llvm_type(self.dtype, 1).intrinsic_name
        signature = ir.FunctionType(returns, [operand.value.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}.{overload}")
        return self._with(self.builder.call(function, [operand.value for operand in operands]))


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
        builder, kind = row.builder, _llvm_type(self.storage, lanes)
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


def floats(array: NDArray[Any]) -> Matrix:
    """Describe a 2-D array of bfloat16, float16 or float32, whose items are loaded and stored as float32."""
    if array.dtype not in _FLOAT_FORMATS:
        raise TypeError(f"expected bfloat16, float16 or float32, got {array.dtype}")
    return _FLOAT_FORMATS[array.dtype].of(array)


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
