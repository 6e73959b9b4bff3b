"""Paddle's `.pdparams`: a pickled dict of NumPy arrays.

Nothing is unpickled, and each array is a view of the place where its bytes lie.

Protocol 2, the default of Paddle 2.0 to 2.2, has no opcode for bytes. It stores each byte as the character of that
number, in UTF-8, so such an array is decoded whole when any of it is read.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fd_loader.errors import LoaderError
from fd_loader.formats.pickles import Global, Machine, Run, pickle_errors
from fd_loader.formats.shapes import checked_shape
from fd_loader.formats.unfinished import impostor, weights_file
from fd_loader.host.memory import Array, raw
from fd_loader.pipeline.filler import Filler
from fd_loader.storage.files import File
from fd_loader.tensor.dtypes import BFLOAT16, BYTE, FP8, DType
from fd_loader.tensor.lazy import LazyTensor, View, compute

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


@dataclass
class _Array:
    """An array is pickled empty, and gets its contents from a later BUILD."""

    tensor: LazyTensor | None = None


def read(path: Path) -> dict[str, LazyTensor]:
    with weights_file(path, read) as (file, stream, tensors):
        start = stream.read(256)
        if not start.startswith(b"\x80"):
            raise LoaderError(f"{path} {impostor(start) or 'is not a pickle that paddle.save wrote'}")
        stream.seek(0)
        with pickle_errors(path, file.size):
            tensors |= _tensors(_Machine(file, stream).run())
    return tensors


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


class _Machine(Machine):
    def __init__(self, file: File, stream: BinaryIO) -> None:
        super().__init__(stream, file.size)
        self._file = file
        self._places: dict[str, int] = {}  # a short text may yet turn out to be an array's bytes

    def find(self, module: str, name: str) -> Global | None:
        return Global(_CALLABLES[module, name]) if (module, name) in _CALLABLES else None

    def text(self, text: str, offset: int) -> str:
        if text == _SPLIT_ARRAYS:
            raise ValueError("its arrays above 1 GiB are stored in slices; save it again with protocol 4")
        self._places[text] = offset
        return text

    def call(self, function: Any, arguments: Any) -> Any:
        match function, arguments:
            case Global("array"), _:
                return _Array()
            case Global("buffer"), (Run() as data, np.dtype() as dtype, shape, order):
                return _Array(self._view(data, dtype, shape, order == "F"))
            case Global("dtype"), (str(code), *_) if re.fullmatch(r"b1|[iu][1248]|f[248]|c8|c16", code):
                return BFLOAT16 if code == "u2" else np.dtype(code)  # Paddle saves bfloat16 as uint16
            case Global("dtype"), (Global(role), *_) if role in _NAMED_TYPES:
                return _NAMED_TYPES[role]
            case Global("encode"), (str() | Run(is_text=True) as text, "latin1"):
                return Run(self._places[text], len(text.encode()), True) if isinstance(text, str) else text
            case Global("bytes"), ():
                return Run(0, 0)
            case Global("dict"), ():
                return {}
            case Global("tuple"), (tuple(items),):
                return items
        raise ValueError("it holds something other than arrays of numbers")

    def build(self, target: Any, state: Any) -> None:
        match target, state:
            case _Array(), (_, shape, np.dtype() as dtype, bool(fortran), Run() as data):
                target.tensor = self._view(data, dtype, shape, fortran)
            case np.dtype(), (_, "<" | "|" | "=", *_):
                pass
            case _:
                raise ValueError("it holds something other than little-endian arrays of numbers")

    def _view(self, data: Run, dtype: DType, claimed: object, fortran: bool) -> LazyTensor:
        self.count_tensor()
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
