"""PyTorch's `.bin`, read without torch. Its tensors are views of the file, as in any other format.

Since torch 1.6 it is a zip archive of a pickle and one uncompressed record for each storage. Before, it was five
pickles: a magic number, a version, the writer's integer sizes, the tensors, and the keys of the storages. Those
follow in that order, each after its number of elements as a u64.
"""

from __future__ import annotations

import io
import struct
import zipfile
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np

from fd_loader.errors import LoaderError, logger
from fd_loader.formats.pickles import pickle_errors
from fd_loader.formats.pytorch_pickle import Storage, TorchMachine, Window
from fd_loader.formats.unfinished import impostor, weights_file
from fd_loader.host.memory import Array, raw
from fd_loader.pipeline.filler import Filler
from fd_loader.storage.files import File
from fd_loader.tensor.dtypes import BYTE
from fd_loader.tensor.lazy import LazyTensor, Source, View, compute

log = logger(__name__)

_MAGIC, _VERSION = 0x1950A86A20F9469CFC6C, 1001
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # ends with the lengths of the name and the padding that follow it
_MOST_PICKLE_BYTES = 32 << 20
_MOST_DIRECTORY_BYTES = 6 << 20

_Locate = Callable[[Window], tuple[Source, int]]
"""Where a tensor's storage starts."""


def read(path: Path) -> dict[str, LazyTensor]:
    with weights_file(path, read) as (file, stream, tensors):
        start = stream.read(256)
        if not start.startswith((b"PK\3\4", b"\x80")):
            raise LoaderError(f"{path} {impostor(start) or 'is not a file that torch.save wrote'}")
        stream.seek(0)
        try:
            with pickle_errors(path, file.size):
                tensors |= _archive(file, stream) if start.startswith(b"PK") else _before_zip(file, stream)
        except (zipfile.BadZipFile, zlib.error, struct.error, RuntimeError, OverflowError) as error:
            raise LoaderError(f"{path} is truncated or damaged ({error}); download it again") from error
    return tensors


def _before_zip(file: File, stream: BinaryIO) -> dict[str, LazyTensor]:
    machine = TorchMachine(stream, file.size)
    if machine.run() != _MAGIC or machine.run() != _VERSION:
        raise ValueError("it is a pickle that torch.save did not write")
    _, state, keys = machine.run(), machine.run(), machine.run()
    if type(keys) is not list or any(type(key) is not str for key in keys):
        raise TypeError
    if sorted(keys) != sorted(machine.storages):
        raise ValueError(f"it needs {len(machine.storages)} storages and holds {len(keys)}; download it again")
    starts, position = {}, stream.tell()
    for key in keys:
        storage = machine.storages[key]
        if position + 8 + storage.nbytes > file.size:
            raise EOFError
        stream.seek(position)
        if int.from_bytes(stream.read(8), "little") * storage.dtype.itemsize != storage.nbytes:
            raise ValueError(f"the storage at byte {position} is not of its stated size; download it again")
        starts[key] = position + 8
        position += 8 + storage.nbytes
    return _tensors(state, lambda window: (file, starts[window.storage.key]))


def _archive(file: File, stream: BinaryIO) -> dict[str, LazyTensor]:
    rationed = _Rationed(stream)
    with zipfile.ZipFile(cast(BinaryIO, rationed)) as archive:
        rationed.lift(file.size)
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}
        if "data.pkl" not in members or "constants.pkl" in members:
            raise ValueError("it is an archive that torch.save did not write")
        if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members.values()):
            raise ValueError("it is compressed by a method that torch does not read")
        data = _small(archive, members["data.pkl"])
        machine = TorchMachine(io.BytesIO(data), len(data))
        state = machine.run()
        records = {key: _record(members, storage) for key, storage in machine.storages.items()}
        swapped = "byteorder" in members and _small(archive, members["byteorder"]) == b"big"
        if not swapped and all(record.compress_type == zipfile.ZIP_STORED for record in records.values()):
            starts = {key: _start(file, stream, record) for key, record in records.items()}
            return _tensors(state, lambda window: (file, starts[window.storage.key]))

        @cache  # tensors that share a storage share a source too, which is how tied weights are recognized
        def unpacked(key: str, width: int) -> Array:
            if len(data := archive.read(records[key])) != records[key].file_size:
                raise EOFError
            return raw(np.frombuffer(data, f"u{width}").byteswap()) if width > 1 else np.frombuffer(data, BYTE)

        def in_memory(window: Window) -> tuple[Source, int]:
            width = window.dtype.itemsize // (2 if window.dtype.kind == "c" else 1)
            return unpacked(window.storage.key, width if swapped else 1), 0

        log.warning("%s is compressed or big-endian, so it is read into memory whole", file.path)
        return _tensors(state, in_memory)


class _Rationed:
    """A stream that refuses a long read. `zipfile` reads and parses whatever directory an archive claims to have."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self._size: int | None = None

    def lift(self, size: int) -> None:
        """Allow any read within the file's size."""
        self._size = size

    def read(self, count: int = -1) -> bytes:
        if self._size is None and count > _MOST_DIRECTORY_BYTES:
            raise ValueError(f"its list of members has {count} bytes, and the limit is {_MOST_DIRECTORY_BYTES}")
        return self._stream.read(min(count, self._size or count))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _small(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> bytes:
    if member.file_size > _MOST_PICKLE_BYTES:
        raise ValueError(f"{member.filename:.200} has {member.file_size} bytes; the limit is {_MOST_PICKLE_BYTES}")
    with archive.open(member) as stream:
        return stream.read(_MOST_PICKLE_BYTES + 1)


def _record(members: dict[str, zipfile.ZipInfo], storage: Storage) -> zipfile.ZipInfo:
    record = members.get(f"data/{storage.key}")
    if record is None or record.file_size < storage.nbytes:
        raise ValueError(f"it lacks the {storage.nbytes} bytes of storage {storage.key:.200}; download it again")
    return record


def _start(file: File, stream: BinaryIO, record: zipfile.ZipInfo) -> int:
    stream.seek(record.header_offset)
    signature, name, padding = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    start: int = record.header_offset + _LOCAL_HEADER.size + name + padding
    if signature != b"PK\3\4" or start + record.file_size > file.size:
        raise zipfile.BadZipFile(f"{record.filename:.200} is not where the archive says")
    return start


def _tensors(state: Any, locate: _Locate) -> dict[str, LazyTensor]:
    if not isinstance(state, dict):
        raise ValueError("it holds no dict of tensors")
    for name, value in state.items():
        if not isinstance(value, Window):
            raise ValueError(f"{name} is not a dense tensor, and only a flat dict of them is admitted")
    return {name: _tensor(name, window, *locate(window)) for name, window in state.items()}


def _tensor(name: str, window: Window, source: Source, start: int) -> LazyTensor:
    view = View(source, start + window.offset, window.shape, window.dtype, window.strides)
    if not view.nbytes:
        return View(source, start, window.shape, window.dtype)
    if window.offset + view.extent > window.storage.nbytes:
        raise ValueError(f"{name} reaches beyond the {window.storage.nbytes} bytes of its storage")
    if view.is_verbatim:
        view = View(source, view.offset, view.shape, view.dtype)
    if not (window.negated or window.conjugated):
        return view
    if view.dtype.kind == "b":
        raise TypeError
    return compute(partial(_resolve, view, window), [view], [(view.shape, view.dtype)], scratch=0)[0]


def _resolve(stored: View, window: Window, filler: Filler, out: Array) -> None:
    """torch negates and conjugates lazily, and saves the values from before with a flag."""
    filler.fill(stored, out)
    if window.conjugated and out.dtype.kind == "c":
        np.conjugate(out, out=out)
    if window.negated:
        np.negative(out, out=out)
