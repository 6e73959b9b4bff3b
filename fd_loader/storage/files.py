"""Local files as a kind of storage, and opening them to read their headers."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from fd_loader.errors import LoaderError, os_errors
from fd_loader.storage.blob import Blob
from fd_loader.storage.changes import Snapshot, tail_of
from fd_loader.storage.file_reader import FileReader, most_open

_SERIAL_WAIT = 0.002  # seconds of waiting after which threads take over, or an eighth of that for each file so far
_MOST_THREADS = 32
_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class File(Snapshot, Blob):
    """Holds no descriptor, so a plan can outlive any number of loads and cross a fork."""

    list_tensors: Callable[[Path], Mapping[str, Any]] | None = field(default=None, repr=False)
    """Reads its header again, for an error that has no other way to name a tensor."""

    request_size = 4 << 20  # large enough for a disk to reach its speed, and small enough for the CPU's cache
    gap_size = 256 << 10
    new_reader = staticmethod(FileReader)


def for_each_file(visit: Callable[[Path], _T], paths: Collection[Path]) -> list[_T]:
    """`map`, on threads once storage has kept it waiting. For cached files, threads would only compete for the GIL."""
    results: list[_T] = []
    pending = iter(paths)
    began = time.perf_counter() - time.thread_time()
    for path in pending:
        results.append(visit(path))
        waited = time.perf_counter() - time.thread_time() - began
        if waited > _SERIAL_WAIT * max(1, len(results) / 8) and len(results) + 1 < len(paths):
            return results + _in_threads(visit, list(pending))
    return results


def _in_threads(visit: Callable[[Path], _T], paths: list[Path]) -> list[_T]:
    pool = ThreadPoolExecutor(most_open(_MOST_THREADS), "fd_loader")
    visits: list[Future[_T]] = []
    try:
        with suppress(RuntimeError):  # the system allows no more threads, so this one visits the rest
            for path in paths:
                visits.append(pool.submit(visit, path))
        return [each.result() for each in visits] + [visit(path) for path in paths[len(visits) :]]
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def opened(path: Path, **hooks: Any) -> Iterator[tuple[File, BinaryIO]]:
    """Open a file to read its header, without the kernel reading ahead into weights that we may not want."""
    with os_errors("read", path):
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would block
            raise LoaderError(f"{path} is not a regular file")
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            status = os.fstat(stream.fileno())
            yield File(path.absolute(), status, tail_of(stream.fileno(), status), **hooks), stream
