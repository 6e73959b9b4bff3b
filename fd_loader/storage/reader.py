"""Reading byte ranges into memory by the quickest route.

Cached bytes are copied from the page cache. Others bypass it, because filling it is slower than a fast disk.
On slow storage they go through it after all: that costs nothing there, and restarts and other ranks gain.
"""

from __future__ import annotations

import errno
import os
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np

from fd_loader.errors import LoaderError, os_errors
from fd_loader.host.libc import PAGE, Mapping
from fd_loader.host.memory import Allocator, Array, Buffers, address, in_huge_pages
from fd_loader.storage.changes import ChangeGuard
from fd_loader.storage.files import File, most_open
from fd_loader.storage.huge_cache import HUGE_PAGE, cache_huge_page
from fd_loader.storage.speedometer import Speedometer

Observer = Callable[[File, int, Array], None]
"""Called on the reading thread with the file, the offset and the bytes of each finished read."""

_DIRECT_FROM = 128 << 10
_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")
_BOUNCE = 1 << 20  # the most that FUSE takes as one request; sixteen in flight stay in the CPU's cache


class _Handle:
    """A file's descriptors. They close with the last reference, so eviction never pulls one from under a read."""

    def __init__(self, file: File, guard: ChangeGuard) -> None:
        with ExitStack() as resources:
            self.buffered = os.open(file.path, os.O_RDONLY)
            resources.callback(os.close, self.buffered)
            guard.check(file, os.fstat(self.buffered))
            os.posix_fadvise(self.buffered, 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead into other ranks' bytes
            self.mapping = Mapping(self.buffered, file.size)
            resources.callback(self.mapping.close)
            self.direct: int | None
            try:
                self.direct = os.open(file.path, os.O_RDONLY | os.O_DIRECT)
            except OSError:  # the file system has no direct I/O, or descriptors are short
                self.direct = None
            else:
                resources.callback(os.close, self.direct)
                guard.check(file, os.fstat(self.direct))
            self.close = weakref.finalize(self, resources.pop_all().close)


class Reader:
    """Reads for one load, from any number of threads."""

    def __init__(self, allocator: Allocator, observer: Observer | None = None) -> None:
        self.cold = False
        """Whether the latest large read was not in the page cache."""
        self.wanted: Callable[[File, int, int], bool] = lambda file, start, stop: False
        """Whether the load will read all the bytes from `start` to `stop`."""
        self.guard = ChangeGuard()
        self._observer = observer
        self._lock = threading.Lock()
        self._recent: dict[File, _Handle] = {}
        self._alive: weakref.WeakSet[_Handle] = weakref.WeakSet()
        self._most_open = most_open(64)
        self._storage = Speedometer()
        self._bounce = Buffers(allocator, _BOUNCE)

    def read(self, file: File, offset: int, out: Array) -> None:
        """Fill the contiguous bytes `out` from `offset` on."""
        size = len(out)
        try:
            handle = self._recent.get(file) or self._open(file)
            if not self._is_cold(handle, offset, size):
                if not self._storage.fast:
                    self._cache_huge(handle, file, offset, offset + size)
                _read_buffered(handle.buffered, file, offset, out)
            elif (done := self._read_cold(handle, offset, out)) < size:
                with self._storage.timing(size - done):
                    self._cache_huge(handle, file, offset + done, offset + size)
                    _read_buffered(handle.buffered, file, offset + done, out[done:])
        except OSError as error:
            raise _unreadable(file, offset, error) from error
        if self._observer:
            self._observer(file, offset, out)

    def scatter(self, file: File, start: int, stop: int, outs: list[Any]) -> bool:
        """Fill contiguous arrays, in turn, with one request.

        False if that fell short, or if the range has to be `read` in one piece: for direct I/O, or for an observer.
        """
        if self._observer or len(outs) > _MOST_BUFFERS:
            return False
        try:
            handle = self._recent.get(file) or self._open(file)
            if self._is_cold(handle, start, stop - start) or not self._storage.fast:
                return False
            return os.preadv(handle.buffered, outs, start) == stop - start
        except OSError as error:
            raise _unreadable(file, start, error) from error

    def confirm(self, file: File) -> None:
        """Refuse what was read so far if the file has changed. A write moves its times before it moves any byte."""
        handle = self._recent.get(file)
        with os_errors("read", file.path):
            self.guard.check(file, os.fstat(handle.buffered) if handle else None)

    def close(self) -> None:
        handles = list(self._alive)  # or they would close in finalizers, which swallow a Ctrl-C
        self._recent.clear()
        self._bounce.clear()
        for handle in handles:
            handle.close()

    def _open(self, file: File) -> _Handle:
        with self._lock:
            if file not in self._recent:
                if len(self._recent) >= self._most_open:
                    del self._recent[next(iter(self._recent))]
                self._recent[file] = handle = _Handle(file, self.guard)
                self._alive.add(handle)
            return self._recent[file]

    def _is_cold(self, handle: _Handle, offset: int, size: int) -> bool:
        if size < _DIRECT_FROM:
            return False
        cold = self.cold = not handle.mapping.holds(offset + size // 2)
        return cold

    def _read_cold(self, handle: _Handle, offset: int, out: Array) -> int:
        """Read direct for as long as that works and the storage is fast. Gives the number of bytes."""
        # Into small pages that lie scattered, a disk delivers at half its speed. Those are filled through a buffer.
        size, lead, in_place = len(out), offset % PAGE, in_huge_pages(out)
        step = lead + size if in_place else even_step(lead + size, _BOUNCE)
        for start in range(-lead, size, step):
            done = max(start, 0)
            if not (
                self._storage.fast and self._read_direct(handle, offset + done, out[done : start + step], in_place)
            ):
                return done
        return size

    def _cache_huge(self, handle: _Handle, file: File, start: int, stop: int) -> None:
        """Cache the huge pages that a range touches, except those in which some bytes are not ours."""
        for page in range(start - start % HUGE_PAGE, stop, HUGE_PAGE):
            if (direct := handle.direct) is not None and self.wanted(file, page, page + HUGE_PAGE):
                cache_huge_page(file.stat.st_dev, direct, handle.buffered, page)

    def _read_direct(self, handle: _Handle, offset: int, out: Array, in_place: bool) -> bool:
        """Read past the page cache. False if that cannot be done."""
        if (descriptor := handle.direct) is None:
            return False
        try:
            with self._storage.timing(len(out)):
                if in_place:
                    return _read_in_place(descriptor, offset, out)
                with self._bounce.lend(_BOUNCE) as buffer:
                    return _read_through(buffer, descriptor, offset, out)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EFAULT):  # blocks larger than a page; device-mapped memory
                raise
            handle.direct = None
            return False


def read_once(file: File, offset: int, out: Array) -> None:
    """A lone, short read, which would be over before a `Reader` was set up."""
    try:
        descriptor = os.open(file.path, os.O_RDONLY)
        try:
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_RANDOM)
            (guard := ChangeGuard()).check(file, os.fstat(descriptor))
            _read_buffered(descriptor, file, offset, out)
            guard.check(file, os.fstat(descriptor))
        finally:
            os.close(descriptor)
    except OSError as error:
        raise _unreadable(file, offset, error) from error


def _unreadable(file: File, offset: int, error: OSError) -> LoaderError:
    return LoaderError(f"cannot read {file.path} at byte {offset}: {error.strerror or error}")


def _read_in_place(descriptor: int, offset: int, out: Array) -> bool:
    """One direct read, with no buffer between.

    Direct I/O moves whole pages to aligned addresses. The pages that cover the range land in the aligned
    interior of `out` and overflow into `tail`; then the bytes slide to where they belong:

        file   |..lead..====================|======....|
        out        [--|..lead..====================|-]     tail  |======....|
    """
    size, lead = len(out), offset % PAGE
    skip = -address(out) % PAGE
    interior = (size - skip) // PAGE * PAGE
    landed = interior - lead
    buffers = [out[skip : skip + interior].data]
    if rest := size - landed:
        spare = np.empty(4 * PAGE, np.uint8)
        tail = spare[-address(spare) % PAGE :][: rest + -rest % PAGE]
        buffers.append(tail.data)
    if os.preadv(descriptor, buffers, offset - lead) < lead + size:
        return False
    if skip + lead:
        out[:landed] = out[skip + lead : skip + interior]
    if rest:
        out[landed:] = tail[:rest]
    return True


def _read_through(buffer: Array, descriptor: int, offset: int, out: Array) -> bool:
    """One direct read by way of a buffer, which has room for the pages that cover the range."""
    lead = offset % PAGE
    end = lead + len(out)
    if os.preadv(descriptor, [buffer[: end + -end % PAGE].data], offset - lead) < end:
        return False
    out[:] = buffer[lead:end]
    return True


def even_step(size: int, most: int) -> int:
    """A whole number of pages, up to `most` bytes, that cuts `size` bytes into the fewest and most equal runs."""
    step = -(-size // -(-size // most))
    return min(most, step + -step % PAGE)


def _read_buffered(descriptor: int, file: File, offset: int, out: Array) -> None:
    done = os.preadv(descriptor, [out.data], offset)
    while done < len(out):
        if not (count := os.preadv(descriptor, [out[done:].data], offset + done)):
            raise LoaderError(f"{file.path} was cut short while loading: it ends before byte {offset + len(out)}")
        done += count
