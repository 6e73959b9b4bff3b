"""From Python functions to machine code, which is kept on disk."""

# Numba's code generation helpers have no annotations.
# mypy: allow-untyped-calls

from __future__ import annotations

import pkgutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys
from numba.extending import intrinsic

from fd_loader.host.forks import postponing_forks
from fd_loader.kernels.simd.vectors import Vector

Function = TypeVar("Function", bound=Callable[..., Any])

_REVISION = zlib.crc32(
    b"".join(pkgutil.get_data(__name__, f"{name}.py") or b"" for name in ("compiling", "floats", "matrices", "vectors"))
)


class _OptionalCache(FunctionCache):  # type: ignore[misc]
    """Numba's own lets a full disk or a damaged entry fail the call, although compiling would serve."""

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Numba's would first import all that a compilation needs, which takes half a second."""
        try:
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # unpickling raises almost anything
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(Exception):
            super().save_overload(signature, compiled)


def kernel(function: Function) -> Function:
    """Compile on first use, to run without the GIL, and keep the result on disk if there is a writable place."""
    # Numba watches only the kernel's own file. Its cache entry's name has to stand for the code inlined from here.
    function.__qualname__ += f"_{_REVISION:08x}"
    dispatcher = numba.njit(nogil=True, error_model="numpy", no_cfunc_wrapper=True)(function)
    with suppress(RuntimeError):  # no place is writable
        dispatcher._cache = _OptionalCache(function)
    dispatcher._compile_for_args = _postponing_forks(dispatcher._compile_for_args)  # called for each new signature
    return cast(Function, dispatcher)


def _postponing_forks(compile_for: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*arguments: Any, **options: Any) -> Any:
        with postponing_forks:
            return compile_for(*arguments, **options)

    return guarded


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
