"""A file as it was when its header was read, and the plain ways of opening one."""

from __future__ import annotations

import errno
import os
import resource
import stat
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from fd_loader.errors import LoaderError, os_errors

_PATIENCE = 0.002  # seconds in all, and an eighth of that for each file
_VISITORS = 32
_TAIL = 512
_T = TypeVar("_T")


@dataclass(frozen=True, eq=False)
class File:
    """Holds no descriptor, so a plan can outlive any number of loads and cross a fork."""

    path: Path
    stat: os.stat_result
    checksummed: bool = False
    """Whoever reads it verifies the bytes, so its stat need not vouch for them."""
    tail: bytes = field(default=b"", repr=False)
    """Its last bytes."""
    faults: list[str] = field(default_factory=list, repr=False)
    """Why it must not be read, although its header is sound."""
    reader: Callable[[Path], Mapping[str, Any]] | None = field(default=None, repr=False)
    """Lists its tensors again, for an error that has no other way to name one."""

    @property
    def size(self) -> int:
        return self.stat.st_size


def most_open(wanted: int) -> int:
    """How many files to hold open at once, leaving most of the process's descriptors to others."""
    return max(1, min(wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16))


def for_each_file(visit: Callable[[Path], _T], paths: Collection[Path]) -> list[_T]:
    """`map`, with threads from when the storage has kept it waiting. Before that they would only share the GIL."""
    results: list[_T] = []
    pending = iter(paths)
    began = time.perf_counter() - time.thread_time()
    for path in pending:
        results.append(visit(path))
        waited = time.perf_counter() - time.thread_time() - began
        if waited > _PATIENCE * max(1, len(results) / 8) and len(results) + 1 < len(paths):
            return results + _in_threads(visit, list(pending))
    return results


def _in_threads(visit: Callable[[Path], _T], paths: list[Path]) -> list[_T]:
    pool = ThreadPoolExecutor(most_open(_VISITORS), "fd_loader")
    visits: list[Future[_T]] = []
    try:
        with suppress(RuntimeError):  # the system allows no more threads, so this one visits the rest
            for path in paths:
                visits.append(pool.submit(visit, path))
        return [each.result() for each in visits] + [visit(path) for path in paths[len(visits) :]]
    finally:
        pool.shutdown(cancel_futures=True)


@contextmanager
def opened(path: Path, reader: Callable[[Path], Mapping[str, Any]] | None = None) -> Iterator[tuple[File, BinaryIO]]:
    """Open a file to read its header, without the kernel reading ahead into weights that we may not want."""
    with os_errors("read", path):
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would block
            raise LoaderError(f"{path} is not a regular file")
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            status = os.fstat(stream.fileno())
            tail = os.pread(stream.fileno(), _TAIL, max(0, status.st_size - _TAIL))
            yield File(path.absolute(), status, tail=tail, reader=reader), stream


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # network and FUSE file systems may have no way to flush a folder
            raise
    finally:
        os.close(descriptor)
