"""The safetensors format: a little-endian 64-bit length, a JSON header of that length, then the tensors' bytes."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import accumulate, pairwise, repeat
from operator import itemgetter
from pathlib import Path
from typing import Any, BinaryIO

import ml_dtypes
import numpy as np
import orjson

from fd_loader.errors import LoaderError
from fd_loader.formats.jsonfile import too_much
from fd_loader.formats.shapes import MOST_AXES, checked_shape
from fd_loader.formats.unfinished import impostor, weights_file
from fd_loader.host.libc import PAGE
from fd_loader.storage.files import File, opened
from fd_loader.tensor.block_types import NARROW_FLOATS, block_type, check_rows
from fd_loader.tensor.dtypes import BFLOAT16, FP8, DType
from fd_loader.tensor.lazy import LazyTensor, Shape, View

MOST_HEADER_BYTES = 100_000_000  # the format's own limit
_MOST_BYTES = 1 << 63  # of a file, and well within the integers that orjson writes
_LONGEST_SHAPE = 24 * MOST_AXES  # characters
_INCOMPLETE = "an entry needs a dtype, a shape and two data_offsets"

_Kind = tuple[Shape, DType, int]
"""A shape, a type, and the bytes that they come to."""

_TYPES: dict[str, DType] = {
    "BOOL": np.dtype(bool),
    **{f"{kind.upper()}{8 * size}": np.dtype(f"{kind}{size}") for kind in "ui" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "C64": np.dtype(np.complex64),
    "BF16": BFLOAT16,
    "F8_E4M3": FP8,
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    **{block.name: block.dtype for block in NARROW_FLOATS},
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_TYPES["U16"] = BFLOAT16  # Paddle has no uint16, and saves bfloat16 under that name


def read(path: Path) -> dict[str, View]:
    """A file's tensors, once its header is known to account for every byte of it."""
    with weights_file(path, read) as (file, stream, tensors):
        header, base, _ = _parse(path, file, stream)
        tensors |= _views(file, header, base)
    return tensors


def stamp_of(path: Path) -> str | None:
    """The framework that a file says it is for, such as "pt". transformers and PaddleFormers check this."""
    with opened(path) as (file, stream):
        return _parse(path, file, stream)[2].get("format")


def _parse(path: Path, file: File, stream: BinaryIO) -> tuple[dict[str, Any], int, dict[str, str]]:
    """The header's entries, the offset of the data, and the metadata."""
    start = stream.read(256)
    length = int.from_bytes(start[:8], "little")
    if file.size < 8 or not 0 < length <= min(MOST_HEADER_BYTES, file.size - 8):
        raise LoaderError(f"{path} {impostor(start) or _bad_length(length, file.size)}")
    stream.seek(8)
    if excess := too_much(text := stream.read(length)):
        raise LoaderError(f"{path} has a header of {excess}")
    try:
        header = orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise LoaderError(f"{path} has a damaged header: {error}") from None
    if not isinstance(header, dict):
        raise LoaderError(f"{path} has a damaged header: it is not a JSON object")
    metadata = header.pop("__metadata__", None)
    if metadata is not None and not (isinstance(metadata, dict) and all(type(v) is str for v in metadata.values())):
        raise LoaderError(f"{path} has a damaged header: __metadata__ must map names to strings")
    return header, 8 + length, metadata or {}


def _bad_length(length: int, size: int) -> str:
    if size >= 8 and not 0 < length <= MOST_HEADER_BYTES:
        return f"is not a safetensors file: it claims a header of {length} bytes, and the limit is {MOST_HEADER_BYTES}"
    return f"is truncated: it ends within its header, after {size} bytes; download it again"


def _views(file: File, header: dict[str, Any], base: int) -> dict[str, View]:
    """This sees every tensor of every rank, so it works on whole columns.

    Numbers are compared as text, because to Python 1 == 1.0 == True.
    """
    kinds: list[_Kind] = []
    try:
        spans = list(_column(header, "data_offsets"))
        if spans != (in_turn := sorted(spans)):
            header, spans = dict(sorted(header.items(), key=lambda item: item[1]["data_offsets"])), in_turn
        stated = orjson.dumps(spans)
    except (KeyError, TypeError, RecursionError):
        raise LoaderError(f"{file.path} has a damaged header: {_INCOMPLETE}") from None
    try:
        kinds += map(_kind, _column(header, "dtype"), map(orjson.dumps, _column(header, "shape")))
    except LoaderError as error:
        name = list(header)[len(kinds)]
        raise LoaderError(f"{file.path} has a tensor that cannot be read, at {name:.200}: {error}") from None
    except (KeyError, TypeError, ValueError) as error:  # `kinds` has kept those before the faulty one
        raise _damaged(file, header, len(kinds), error if isinstance(error, ValueError) else _INCOMPLETE) from None
    shapes, dtypes, sizes = zip(*kinds, strict=True) if kinds else ((), (), ())
    due = list(pairwise(accumulate(sizes, initial=0)))
    size = base + sum(sizes)
    if size >= _MOST_BYTES or stated != orjson.dumps(due):
        for index, (span, own) in enumerate(zip(spans, map(list, due), strict=True)):
            if repr(span) != repr(own):
                raise _damaged(file, header, index, f"its bytes are at {span!r:.80}, and should be at {own}")
    if file.size < size:
        raise LoaderError(f"{file.path} is truncated: it has {file.size} of {size} bytes; download it again")
    if file.size > size:
        raise LoaderError(f"{file.path} has {file.size - size} bytes after its last tensor; download it again")
    return dict(zip(header, map(View, repeat(file), accumulate(sizes, initial=base), shapes, dtypes), strict=True))


def _column(header: dict[str, Any], key: str) -> Iterable[Any]:
    return map(itemgetter(key), header.values())


def _damaged(file: File, header: dict[str, Any], index: int, cause: object) -> LoaderError:
    return LoaderError(f"{file.path} has a damaged header at {list(header)[index]:.200}: {cause}")


@lru_cache(maxsize=1024)
def _kind(name: str, shape_text: bytes) -> _Kind:
    if name not in _TYPES:
        raise LoaderError(f"dtype {name!s:.80} is not supported")
    if len(shape_text) > _LONGEST_SHAPE:
        raise ValueError(f"{shape_text[:80].decode(errors='replace')}... is not a shape of up to {MOST_AXES} axes")
    shape = checked_shape(orjson.loads(shape_text), dtype := _TYPES[name])
    if block := block_type(dtype):
        if not shape or shape[-1] % block.values:
            raise LoaderError(f"{name} of shape {shape} has rows that end within a byte, which is not supported")
        shape = (*shape[:-1], shape[-1] // block.values)
    return shape, dtype, math.prod(shape) * dtype.itemsize


def header(tensors: Sequence[tuple[str, LazyTensor]], metadata: Mapping[str, str]) -> bytes:
    """What precedes these tensors in a file. It is padded to whole pages, which spares direct reads a shift."""
    entries: dict[str, Any] = {"__metadata__": dict(metadata)} if metadata else {}
    end = 0
    for name, tensor in tensors:
        if (block := block_type(tensor.dtype)) and block not in NARROW_FLOATS:
            raise LoaderError(f"safetensors cannot hold {name} in {block.name} blocks; `save` its `dequantize`d values")
        if name == "__metadata__" or tensor.dtype not in _NAMES:
            raise LoaderError(f"safetensors cannot hold a tensor named {name} of type {tensor.dtype}")
        start, end = end, end + tensor.nbytes
        shape = tensor.shape
        if block:
            check_rows(tensor)
            shape = (*shape[:-1], shape[-1] * block.values)
        entries[name] = {"dtype": _NAMES[tensor.dtype], "shape": shape, "data_offsets": (start, end)}
    try:
        text = orjson.dumps(entries)
    except orjson.JSONEncodeError as error:
        raise LoaderError(f"safetensors cannot hold these names or this metadata: {error}") from None
    text += b" " * (-(8 + len(text)) % PAGE)
    if excess := too_much(text):
        raise LoaderError(f"a safetensors file could not be read back with a header of {excess}")
    return len(text).to_bytes(8, "little") + text
