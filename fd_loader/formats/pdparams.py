"""Paddle's `.pdparams`: a pickled dict of NumPy arrays.

Nothing is unpickled. A small machine follows the opcodes that such a dict is made of, notes where each array's
bytes lie and seeks past them. It imports nothing and calls nothing, whatever the file names.

Protocol 2, the default of Paddle 2.0 to 2.2, has no opcode for bytes. It stores each byte as the character of that
number, in UTF-8, so such an array is decoded whole when any of it is read.
"""

from __future__ import annotations

import math
import pickletools
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fd_loader.errors import LoaderError
from fd_loader.formats.impostors import impostor
from fd_loader.formats.shapes import MOST_TENSORS, checked_shape
from fd_loader.io.files import File, opened
from fd_loader.io.memory import Array, raw
from fd_loader.tensor.dtypes import BFLOAT16, BYTE, FP8, DType
from fd_loader.tensor.filler import Filler
from fd_loader.tensor.lazy import LazyTensor, View, compute

_OPCODES = {opcode.code.encode("latin-1"): opcode.name for opcode in pickletools.opcodes}
_MOST_OPCODES = 64 * MOST_TENSORS
_MOST_TEXT = 1 << 16
_BYTES = {"SHORT_BINBYTES": 1, "BINBYTES": 4, "BINBYTES8": 8, "BYTEARRAY8": 8}  # the width of the length
_TEXT = {"SHORT_BINUNICODE": 1, "BINUNICODE": 4}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_OPERANDS = {  # the width of the number that follows
    **dict.fromkeys(["PROTO", "BININT1", "BINPUT", "BINGET"], 1),
    **dict.fromkeys(["BININT", "LONG_BINPUT", "LONG_BINGET"], 4),
    "BININT2": 2,
    "FRAME": 8,
}
_PARAMETER_NAMES = "StructuredToParameterName@@"
_SPLIT_ARRAYS = "UnpackBigParamInfor@@"

_CALLABLES = {
    ("numpy.core.multiarray", "_reconstruct"): "array",
    ("numpy._core.multiarray", "_reconstruct"): "array",
    ("numpy.core.numeric", "_frombuffer"): "buffer",
    ("numpy._core.numeric", "_frombuffer"): "buffer",
    ("numpy", "ndarray"): "class",
    ("numpy", "dtype"): "dtype",
    ("collections", "OrderedDict"): "dict",
    ("builtins", "tuple"): "tuple",
    ("__builtin__", "tuple"): "tuple",
    ("__builtin__", "bytes"): "bytes",
    ("_codecs", "encode"): "encode",
    ("ml_dtypes", "bfloat16"): "bfloat16",
    ("ml_dtypes", "float8_e4m3fn"): "float8_e4m3fn",
}
_NAMED_TYPES = {"bfloat16": BFLOAT16, "float8_e4m3fn": FP8}


@dataclass(frozen=True)
class _Global:
    role: str


@dataclass(frozen=True)
class _Run:
    offset: int
    size: int
    is_text: bool = False


@dataclass
class _Array:
    """An array is pickled empty, and gets its contents from a later BUILD."""

    tensor: LazyTensor | None = None


def read(path: Path) -> dict[str, LazyTensor]:
    with opened(path) as (file, stream):
        start = stream.read(256)
        if not start.startswith(b"\x80"):
            raise LoaderError(f"{path} {impostor(start) or 'is not a pickle that paddle.save wrote'}")
        stream.seek(0)
        try:
            return _tensors(_Machine(file, stream).run())
        except EOFError:
            raise LoaderError(f"{path} is truncated: it ends after {file.size} bytes; download it again") from None
        except ValueError as error:
            raise LoaderError(f"{path} cannot be loaded: {error}") from None
        except (LookupError, TypeError):
            raise LoaderError(f"{path} is a damaged pickle, near byte {stream.tell()}") from None


def _tensors(state: Any) -> dict[str, LazyTensor]:
    if not isinstance(state, dict):
        raise ValueError("it holds no dict of arrays")
    tensors = {}
    for name, value in state.items():
        match value:
            case _Array(LazyTensor() as tensor) | (str(), _Array(LazyTensor() as tensor)):
                tensors[name] = tensor
            case _ if name != _PARAMETER_NAMES:
                raise ValueError(f"{name} is not an array, and only a flat dict of arrays is admitted")
    return tensors


class _Machine:
    def __init__(self, file: File, stream: BinaryIO) -> None:
        self._file = file
        self._stream = stream
        self._stack: list[Any] = []
        self._marks: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._places: dict[str, _Run] = {}  # a short text may yet turn out to be an array's bytes

    def run(self) -> Any:
        for _ in range(_MOST_OPCODES):
            code = self._read(1)
            if code == b".":
                return self._stack.pop()
            name = _OPCODES[code]
            operand = self._read(_OPERANDS[name]) if name in _OPERANDS else b""
            self._step(name, int.from_bytes(operand, "little", signed=name == "BININT"))
        raise ValueError(f"it holds more than the limit of {MOST_TENSORS} tensors")

    def _step(self, name: str, number: int) -> None:
        stack = self._stack
        match name:
            case "MEMOIZE":
                self._memo[len(self._memo)] = stack[-1]
            case "BINPUT" | "LONG_BINPUT":
                self._memo[number] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[number])
            case "BININT" | "BININT1" | "BININT2":
                stack.append(number)
            case "LONG1":
                stack.append(int.from_bytes(self._read(self._length(1)), "little", signed=True))
            case "MARK":
                self._marks.append(stack)
                self._stack = []
            case "TUPLE":
                self._stack = self._marks.pop()
                self._stack.append(tuple(stack))
            case "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(self._pop(int(name[-1])))
            case "EMPTY_DICT":
                stack.append({})
            case "SETITEM":
                self._set_items(self._pop(2))
            case "SETITEMS":
                self._stack = self._marks.pop()
                self._set_items(tuple(stack))
            case "GLOBAL":
                stack.append(_global(*(self._stream.readline(256).decode().rstrip("\n") for _ in range(2))))
            case "STACK_GLOBAL":
                stack.append(_global(*self._pop(2)))
            case "REDUCE":
                stack.append(self._call(*self._pop(2)))
            case "BUILD":
                self._build(stack.pop(), stack[-1])
            case "PROTO" | "FRAME" | "READONLY_BUFFER":
                pass
            case _ if name in _CONSTANTS:
                stack.append(_CONSTANTS[name])
            case _ if name in _TEXT:
                stack.append(self._text(self._length(_TEXT[name])))
            case _ if name in _BYTES:
                length = self._length(_BYTES[name])
                stack.append(_Run(self._stream.tell(), length))
                self._stream.seek(length, 1)
            case _:
                raise ValueError(f"it holds something other than arrays (pickle opcode {name})")

    def _read(self, count: int) -> bytes:
        if len(data := self._stream.read(count)) < count:
            raise EOFError
        return data

    def _length(self, width: int) -> int:
        if (length := int.from_bytes(self._read(width), "little")) > self._file.size:
            raise EOFError
        return length

    def _text(self, length: int) -> str | _Run:
        """A text that is too long for a name is left in the file."""
        run = _Run(self._stream.tell(), length, is_text=True)
        if length > _MOST_TEXT:
            self._stream.seek(length, 1)
            return run
        if (text := self._read(length).decode()) == _SPLIT_ARRAYS:
            raise ValueError("its arrays above 1 GiB are stored in slices; save it again with protocol 4")
        self._places[text] = run
        return text

    def _pop(self, count: int) -> tuple[Any, ...]:
        return tuple([self._stack.pop() for _ in range(count)][::-1])

    def _set_items(self, items: tuple[Any, ...]) -> None:
        if type(self._stack[-1]) is not dict or any(type(key) is not str for key in items[::2]):
            raise ValueError("it holds something other than arrays by name")
        self._stack[-1].update(zip(items[::2], items[1::2], strict=True))

    def _call(self, function: Any, arguments: Any) -> Any:
        match function, arguments:
            case _Global("array"), _:
                return _Array()
            case _Global("buffer"), (_Run() as data, np.dtype() as dtype, shape, order):
                return _Array(self._view(data, dtype, shape, order == "F"))
            case _Global("dtype"), (str(code), *_) if re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16", code):
                return BFLOAT16 if code == "u2" else np.dtype(code)  # Paddle saves bfloat16 as uint16
            case _Global("dtype"), (_Global(role), *_) if role in _NAMED_TYPES:
                return _NAMED_TYPES[role]
            case _Global("encode"), (str() | _Run(is_text=True) as text, "latin1"):
                return self._places[text] if isinstance(text, str) else text
            case _Global("bytes"), ():
                return _Run(0, 0)
            case _Global("dict"), ():
                return {}
            case _Global("tuple"), (tuple(items),):
                return items
        raise ValueError("it holds something other than arrays of numbers")

    def _build(self, state: Any, target: Any) -> None:
        match target, state:
            case _Array(), (_, shape, np.dtype() as dtype, bool(fortran), _Run() as data):
                target.tensor = self._view(data, dtype, shape, fortran)
            case np.dtype(), (_, "<" | "|" | "=", *_):
                pass
            case _:
                raise ValueError("it holds something other than little-endian arrays of numbers")

    def _view(self, data: _Run, dtype: DType, claimed: object, fortran: bool) -> LazyTensor:
        shape = checked_shape(claimed, dtype)
        stored, nbytes = shape[::-1] if fortran else shape, math.prod(shape) * dtype.itemsize
        tensor: LazyTensor
        if data.size == nbytes:  # text of one byte for each character is the array as it stands
            tensor = View(self._file, data.offset, stored, dtype)
        elif data.is_text and nbytes < data.size <= 2 * nbytes:
            text = View(self._file, data.offset, (data.size,), BYTE)
            (tensor,) = compute(partial(_decode, self._file.path, text), [text], [(stored, dtype)], 3 * data.size)
        else:
            raise ValueError(f"an array of shape {shape} and type {dtype} has {data.size} bytes")
        return tensor.permute(*reversed(range(len(shape)))) if fortran else tensor


def _decode(path: object, text: LazyTensor, filler: Filler, out: Array) -> None:
    try:
        raw(out).data[:] = str(filler.fetch(text).data, "utf-8").encode("latin-1")
    except ValueError:  # not UTF-8, not Latin-1, or not of the array's length
        raise LoaderError(f"{path} holds a damaged array; download it again") from None


def _global(module: Any, name: Any) -> _Global:
    if type(module) is not str or type(name) is not str:
        raise TypeError
    if (module, name) not in _CALLABLES:
        raise ValueError(f"it refers to {module}.{name}, and only arrays are admitted; nothing in it was run")
    return _Global(_CALLABLES[module, name])
