"""Numbers in registers. Each operation emits an LLVM instruction."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numpy.typing import DTypeLike

_INT32 = ir.IntType(32)
_FLOATS = {2: ir.HalfType(), 4: ir.FloatType()}


def llvm_type(dtype: DTypeLike, lanes: int) -> ir.Type:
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

    def any(self) -> Vector:
        """Whether a mask is true in some lane."""
        bits = self.builder.bitcast(self.value, ir.IntType(self.lanes))
        return self._with(self.builder.icmp_unsigned("!=", bits, bits.type(0)))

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
        return self._with(self.builder.bitcast(self.value, llvm_type(dtype, lanes)), dtype)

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
        return self._with(emit(self.value, llvm_type(dtype, self.lanes)), dtype)

    def shuffle(self, order: Iterable[int], other: Vector | None = None) -> Vector:
        """Pick lanes by index; those of `other` are numbered after this vector's."""
        indices = [int(index) for index in order]
        mask = ir.Constant(ir.VectorType(_INT32, len(indices)), indices)
        return self._with(self.builder.shuffle_vector(self.value, (other or self).value, mask))

    def broadcast(self, other: Vector | float) -> Vector:
        """`other` in as many lanes as this vector has. A Python number also takes this vector's dtype."""
        if not isinstance(other, Vector):
            other = self._with(llvm_type(self.dtype, 1)(other))
        if other.lanes == self.lanes:
            return other
        single = self.builder.insert_element(ir.VectorType(other.value.type, 1)(None), other.value, _INT32(0))
        return other._with(single).shuffle([0] * self.lanes)

    def _with(self, value: ir.Value, dtype: DTypeLike | None = None) -> Vector:
        return Vector(self.builder, value, self.dtype if dtype is None else np.dtype(dtype))

    def _call(self, name: str, returns: ir.Type, *operands: Vector) -> Vector:
        overload = (f"v{self.lanes}" if self.lanes > 1 else "") + llvm_type(self.dtype, 1).intrinsic_name
        signature = ir.FunctionType(returns, [operand.value.type for operand in operands])
        function = cgutils.get_or_insert_function(self.builder.module, signature, f"llvm.{name}.{overload}")
        return self._with(self.builder.call(function, [operand.value for operand in operands]))
