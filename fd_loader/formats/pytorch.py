"""PyTorch's `.bin`: a zip archive of a pickle and one uncompressed record for each storage.

Only torch's restricted `weights_only` unpickler sees the pickle. It loads to the meta device, which reads no
storage and notes where each lies, so the tensors are views of the file as in any other format.
"""

from __future__ import annotations

import logging
import pickle
import pickletools
import struct
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from fd_loader.errors import LoaderError
from fd_loader.formats.impostors import impostor
from fd_loader.formats.shapes import checked_shape
from fd_loader.io.files import opened
from fd_loader.tensor.lazy import LazyTensor, Source, View

log = logging.getLogger(__name__)

_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the name and the padding that follow it


def read(path: Path) -> dict[str, LazyTensor]:
    try:
        import torch
    except ImportError:
        raise LoaderError(f"{path} is a PyTorch pickle, and reading one needs the extra `fd_loader[torch]`") from None
    with opened(path) as (file, stream):
        start = stream.read(256)
        if not start.startswith((b"PK\3\4", b"\x80")):
            raise LoaderError(f"{path} {impostor(start) or 'is not a file that torch.save wrote'}")
        try:
            if records := _records(stream):
                state = _load(torch, stream, "meta")
                offsets = {n: getattr(t.untyped_storage(), "_checkpoint_offset", -1) for n, t in state.items()}
                if all(offset in records for offset in offsets.values()):
                    return {n: _view(n, state[n], file, offset, records[offset]) for n, offset in offsets.items()}
            log.warning("%s is not laid out as torch.save now writes, so it is read into memory whole", path)
            state = _load(torch, stream, "cpu") if start.startswith(b"PK") else _load_legacy(torch, stream)
            return _in_memory(torch, state)
        except LoaderError as error:
            raise LoaderError(f"{path} cannot be loaded: {error}") from None
        except pickle.UnpicklingError as error:
            raise LoaderError(
                f"{path} is damaged or holds more than tensors, and torch's weights_only loading refused it; "
                "save the model's state_dict alone"
            ) from error
        except Exception as error:  # torch and zipfile raise almost anything for a damaged file
            raise LoaderError(f"{path} is truncated or damaged ({error}); download it again") from error


def _records(stream: BinaryIO) -> dict[int, int]:
    """The size of each storage by its offset. Nothing if the file's bytes cannot be used as they lie."""
    stream.seek(0)
    if stream.read(2) != b"PK":
        return {}
    records = {}
    with zipfile.ZipFile(stream) as archive:
        for member in archive.infolist():
            name = member.filename.partition("/")[2]
            if member.compress_type != zipfile.ZIP_STORED or (name == "byteorder" and archive.read(member) == b"big"):
                return {}
            if name.startswith("data/"):
                stream.seek(member.header_offset)
                skipped = sum(_LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size)))
                records[stream.tell() + skipped] = member.file_size
    return records


def _load(torch: Any, stream: BinaryIO, device: object) -> Mapping[str, Any]:
    stream.seek(0)
    state = torch.load(stream, map_location=device, weights_only=True)
    if not isinstance(state, Mapping):
        raise LoaderError("it holds no dict of tensors")
    for name, value in state.items():
        if not isinstance(name, str) or not isinstance(value, torch.Tensor) or value.layout != torch.strided:
            raise LoaderError(f"{name} is not a dense tensor, and only a flat dict of them is admitted")
    return state


def _load_legacy(torch: Any, stream: BinaryIO) -> Mapping[str, Any]:
    """Before torch 1.6: five pickles, of which the last lists the storages that follow.

    A storage that is not listed, torch leaves as whatever its memory held before.
    """
    storages = []

    def keep(storage: Any, _device: str) -> Any:
        storages.append(storage)
        return storage

    state = _load(torch, stream, keep)
    stream.seek(0)
    for _ in range(5):
        listed = {value for _, value, _ in pickletools.genops(stream) if isinstance(value, str)}
    if len(listed) != len(storages):
        raise LoaderError(f"it needs {len(storages)} storages and holds {len(listed)}; download it again")
    return state


def _in_memory(torch: Any, state: Mapping[str, Any]) -> dict[str, LazyTensor]:
    """Tensors that share a storage share a source too, which is how tied weights are recognized."""
    sources: dict[int, Source] = {}
    tensors = {}
    for name, tensor in state.items():
        storage = tensor.untyped_storage()
        source = sources.setdefault(storage.data_ptr(), torch.empty(0, dtype=torch.uint8).set_(storage).numpy())
        tensors[name] = _view(name, tensor, source, 0, storage.nbytes())
    return tensors


def _view(name: str, tensor: Any, source: Source, start: int, size: int) -> LazyTensor:
    """A tensor whose storage is the `size` bytes of `source` from `start` on."""
    try:
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
    except TypeError:
        raise LoaderError(f"{name} has type {tensor.dtype}, which NumPy cannot hold") from None
    skipped = tensor.storage_offset() * dtype.itemsize
    strides = None if tensor.is_contiguous() else tuple(stride * dtype.itemsize for stride in tensor.stride())
    view = View(source, start + skipped, checked_shape(tuple(tensor.shape), dtype), dtype, strides)
    if view.nbytes and skipped + view.extent > size:
        raise LoaderError(f"{name} reaches beyond the {size} bytes of its storage")
    return view
