"""The GGUF container, versions 2 and 3, little-endian.

    "GGUF"  version:u32  tensors:u64  keys:u64
    for each key      name:string  type:u32  value
    for each tensor   name:string  axes:u32  sizes:u64[axes], fastest first  type:u32  offset:u64
    padding to `general.alignment`, then the data that the offsets count from

A string is its length as a u64 and then UTF-8. An array is its items' type, their count as a u64, and the items.
"""

from __future__ import annotations

import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fd_loader.errors import LoaderError
from fd_loader.formats.shapes import checked_shape
from fd_loader.formats.unfinished import impostor, weights_file
from fd_loader.storage.files import File
from fd_loader.tensor.block_types import BLOCK_TYPES, block_type
from fd_loader.tensor.dtypes import BFLOAT16, DType
from fd_loader.tensor.lazy import Shape, View

SUFFIX = ".gguf"
MOST_HEADER_BYTES = 64_000_000
MOST_TENSORS = 1 << 16
MOST_ITEMS = 3_000_000
MOST_KEYS = 1 << 16
MOST_AXES = 4
MOST_NESTING = 4

_PLAIN = {0: "f4", 1: "f2", 24: "i1", 25: "i2", 26: "i4", 27: "i8", 28: "f8"}
_TENSOR_TYPES: dict[int, DType] = {
    **{number: np.dtype(code) for number, code in _PLAIN.items()},
    30: BFLOAT16,
    **{block.number: block.dtype for block in BLOCK_TYPES},
}
_STRING, _ARRAY = 8, 9
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LONGEST_KEPT = 1024  # one number for each layer is a setting; more belong to the tokenizer
_ARRAY_COST = 32  # an array within an array takes as long as this many strings
_READ_AHEAD = 1 << 20


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    """Numbers, strings and short lists of numbers. Any other array is stepped over, and is None."""
    tensors: dict[str, View]


def read(path: Path) -> dict[str, View]:
    """One file's tensors under their GGUF names."""
    return read_header(path).tensors


def read_header(path: Path) -> Header:
    with weights_file(path, read) as (file, stream, tensors):
        cursor = _Cursor(stream, file.size)
        if not cursor.data.startswith(b"GGUF"):
            raise LoaderError(f"{path} {impostor(bytes(cursor.data[:256])) or 'is not a GGUF file'}")
        try:
            header = _parse(file, cursor)
        except LoaderError:
            raise
        except EOFError:
            raise LoaderError(
                f"{path} is truncated or damaged: its header runs past its {file.size} bytes; download it again"
            ) from None
        except ValueError as error:
            raise LoaderError(f"{path} has a damaged header: {error}; download it again") from None
        tensors |= header.tensors
    return header


def _parse(file: File, cursor: _Cursor) -> Header:
    _, version, tensor_count, key_count = cursor.unpack("<4sIQQ")
    if version not in (2, 3):
        found = "big-endian" if version and not version & 0xFFFF else f"of GGUF version {version}"
        raise LoaderError(f"{file.path} is {found}; only little-endian files of versions 2 and 3 can be read")
    for count, most, what in ((tensor_count, MOST_TENSORS, "tensors"), (key_count, MOST_KEYS, "keys")):
        if count > most:
            raise ValueError(f"it claims {count} {what}, and the limit is {most}")

    metadata: dict[str, Any] = {}
    for _ in range(key_count):
        if (key := cursor.string()) in metadata:
            raise ValueError(f"it has the key {key:.200} twice")
        metadata[key] = cursor.value(*cursor.unpack("<I"))
    entries = sorted((_entry(file, cursor) for _ in range(tensor_count)), key=lambda entry: entry[0])

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment.bit_count() != 1:
        raise ValueError(f"general.alignment is {alignment!r:.80}, not a power of two")
    base = cursor.position + -cursor.position % alignment
    tensors: dict[str, View] = {}
    end = 0
    for offset, name, shape, dtype in entries:
        if name in tensors:
            raise ValueError(f"it has the tensor {name:.200} twice")
        tensors[name] = view = View(file, base + offset, shape, dtype)
        if offset % alignment or (offset < end and view.nbytes):
            raise ValueError(f"{name:.200} at offset {offset} is misaligned or overlaps the tensor before it")
        end = max(end, offset + view.nbytes)
    if end and file.size < base + end:
        raise LoaderError(f"{file.path} is truncated: it has {file.size} of {base + end} bytes; download it again")
    return Header(metadata, tensors)


def _entry(file: File, cursor: _Cursor) -> tuple[int, str, Shape, DType]:
    name, (axes,) = cursor.string(), cursor.unpack("<I")
    if axes > MOST_AXES:
        raise ValueError(f"{name:.200} claims {axes} axes, and the limit is {MOST_AXES}")
    *sizes, number, offset = cursor.unpack(f"<{axes}QIQ")
    if (dtype := _TENSOR_TYPES.get(number)) is None:
        raise LoaderError(
            f"{file.path}: {name:.200} has the unknown block type {number}; use another quantization of the model"
        )
    if block := block_type(dtype):
        if not sizes or sizes[0] % block.values:
            raise ValueError(f"the rows of {name:.200} are not whole {block.name} blocks of {block.values} values")
        sizes[0] //= block.values
    return offset, name, checked_shape(sizes[::-1], dtype), dtype


class _Cursor:
    """The header, read as it is parsed: nothing states its length. Raises `EOFError` and `ValueError`."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream = stream
        self._size = size
        self.data = bytearray(stream.read(16 << 10))
        self.position = 0
        self._items = 0

    def unpack(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack_from(layout, self.data, self._advance(struct.calcsize(layout)))

    def string(self) -> str:
        start = self._advance(*self.unpack("<Q"))
        return str(memoryview(self.data)[start : self.position], "utf-8", "replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            return self.unpack(f"<{_number(kind)}")[0]
        kind, count = self.unpack("<IQ")
        if kind == _STRING:
            self._skip_strings(count)
        elif kind == _ARRAY:
            if depth == MOST_NESTING:
                raise ValueError(f"its arrays nest more than {MOST_NESTING} deep")
            self._count(_ARRAY_COST * count)
            for _ in range(count):
                self.value(_ARRAY, depth + 1)
        elif count <= _LONGEST_KEPT:
            self._count(count)
            return list(self.unpack(f"<{count}{_number(kind)}"))
        else:
            self._advance(count * struct.calcsize(f"<{_number(kind)}"))
        return None

    def _skip_strings(self, count: int) -> None:
        """A tokenizer has several hundred thousand, so this loop is most of the time that opening takes."""
        data, position, length_at = self.data, self.position, struct.Struct("<Q").unpack_from
        self._reach(position + 8 * count)
        self._count(count)
        last = len(data) - 8
        for _ in range(count):
            if position > last:
                self._reach(position + 8)
                last = len(data) - 8
            position += 8 + length_at(data, position)[0]
        self._advance(position - self.position)

    def _count(self, items: int) -> None:
        """Items that take time one by one. Long arrays of numbers are stepped over at once."""
        self._items += items
        if self._items > MOST_ITEMS:
            raise ValueError(f"its arrays hold more than the limit of {MOST_ITEMS} items")

    def _advance(self, count: int) -> int:
        start = self.position
        self.position += count
        self._reach(self.position)
        return start

    def _reach(self, end: int) -> None:
        held = len(self.data)
        if end <= held:
            return
        if end > self._size:
            raise EOFError
        if end > MOST_HEADER_BYTES:
            raise ValueError(f"it is longer than the limit of {MOST_HEADER_BYTES} bytes")
        self.data += self._stream.read(min(end + min(held, _READ_AHEAD), MOST_HEADER_BYTES) - held)
        if end > len(self.data):
            raise EOFError


def _number(kind: int) -> str:
    if kind not in _NUMBERS:
        raise ValueError(f"a key has the unknown type {kind}")
    return _NUMBERS[kind]
