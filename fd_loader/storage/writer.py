"""Writing one file from many threads, and publishing finished folders."""

from __future__ import annotations

import errno
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from fd_loader.errors import WriteError, os_errors
from fd_loader.host.libc import PAGE, reserve
from fd_loader.host.memory import Allocator, Array, MiB
from fd_loader.storage.staging import move_into, new_stage, sync

_BUFFER_STEP = 4 * MiB  # buffers of few sizes are reused more often


class Writer:
    """Writes disjoint ranges of a new file past the page cache, which is many times quicker than filling it.

    Direct I/O moves whole pages. A range's ragged ends share theirs with its neighbours, so they wait for `sync`.
    """

    def __init__(self, buffered: int, direct: int, allocator: Allocator) -> None:
        self._buffered = buffered
        self._direct = direct
        self._allocator = allocator
        self._ends: list[tuple[int, bytes]] = []

    def buffer(self, offset: int, size: int) -> Array:
        """Memory for the range at `offset`, placed within its page as the range is in the file's."""
        return self._allocator.pages(size + -size % _BUFFER_STEP + PAGE)[offset % PAGE :][:size]

    def write(self, offset: int, data: Array) -> None:
        """Write bytes that are held in memory from `buffer`."""
        head = min(len(data), -offset % PAGE)
        tail = head + (len(data) - head) // PAGE * PAGE
        try:
            _write_all(self._direct, offset + head, data[head:tail].data)
        except OSError as error:
            if error.errno != errno.EINVAL:  # blocks larger than a page
                raise
            _write_all(self._buffered, offset + head, data[head:tail].data)
        self._ends += [(offset, data[:head].tobytes()), (offset + tail, data[tail:].tobytes())]

    def sync(self) -> None:
        for offset, data in self._ends:
            _write_all(self._buffered, offset, memoryview(data))
        os.fsync(self._buffered)


def _write_all(descriptor: int, offset: int, data: memoryview) -> None:
    done = 0
    while done < len(data):
        done += os.pwrite(descriptor, data[done:], offset + done)


@contextmanager
def creating(path: Path, header: bytes, size: int, allocator: Allocator) -> Iterator[Writer]:
    """A new file of `size` bytes that starts with `header`, and is on disk when the block ends."""
    with os_errors("write", path), ExitStack() as resources:
        buffered = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
        resources.callback(os.close, buffered)
        try:
            direct = os.open(path, os.O_WRONLY | os.O_DIRECT)
            resources.callback(os.close, direct)
        except OSError:  # the file system has no direct I/O
            direct = buffered
        reserve(buffered, size)
        _write_all(buffered, 0, memoryview(header))
        writer = Writer(buffered, direct, allocator)
        yield writer
        writer.sync()


def check_space(folder: Path, needed: int) -> None:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())
    if needed > (free := shutil.disk_usage(existing).free):
        raise WriteError(f"{folder} needs {needed / 1e9:.2f} GB, and its disk has {free / 1e9:.2f} GB free")


@contextmanager
def publishing(folder: Path, is_weights: Callable[[str], bool] = bool) -> Iterator[Path]:
    """A hidden folder whose contents appear in `folder` once the block succeeds, and are removed if it fails.

    A new folder appears by one rename. An existing one keeps all that it holds, and gains the weights last.
    """
    with os_errors("write", folder), new_stage(folder, inside := folder.exists()) as stage:
        yield stage
        for path in [*stage.rglob("*"), stage]:
            sync(path)
        if inside:
            move_into(stage, folder, is_weights)
        else:
            stage.rename(folder)
        sync(stage.parent)
