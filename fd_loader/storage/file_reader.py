"""Reading local files by the quickest route.

Under `io="auto"`, cached bytes are copied from the page cache. Others bypass it, because filling it is slower than a
fast disk. On slow storage they go through it after all: that costs nothing there, and restarts and other ranks gain.
"""

from __future__ import annotations

import errno
import os
import random
import resource
import threading
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from functools import cached_property
from typing import Any

import numpy as np

from fd_loader.errors import LoaderError, os_errors
from fd_loader.host.libc import PAGE, reads_at_once
from fd_loader.host.memory import Allocator, Array, address, in_huge_pages, raw
from fd_loader.storage.blob import Reader, even_step
from fd_loader.storage.changes import ChangeGuard, Snapshot
from fd_loader.storage.routes import Routes
from fd_loader.storage.speedometer import Speedometer

_DIRECT_FROM = 128 << 10
_CACHED_READ = 30e-6  # seconds; no network is this quick
_SHORTEST_ROW = 1 << 10  # a request takes as long as copying a few times this
_ADVISED = 128 << 10  # the kernel may ignore the rest of a longer range
_ZERO_STRIDE = 32 << 10
_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")
_BOUNCE = 1 << 20  # the most that FUSE takes as one request; sixteen in flight stay in the CPU's cache
_random = random.Random()  # our own, so that the host's sequence is left alone


def most_open(wanted: int) -> int:
    """How many files to hold open at once, leaving most of the process's descriptors to others."""
    return max(1, min(wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16))


class _Handle:
    """A file's descriptors. They close with the last reference, so eviction never pulls one from under a read."""

    def __init__(self, file: Snapshot) -> None:
        self._file = file
        self._descriptors: list[int] = []
        self.close = weakref.finalize(self, _close_all, self._descriptors)

    def open(self, guard: ChangeGuard) -> None:
        self.buffered = self._open(os.O_RDONLY, guard)
        os.posix_fadvise(self.buffered, 0, 0, os.POSIX_FADV_RANDOM)  # no read-ahead into other ranks' bytes
        self.direct: int | None = None
        with suppress(OSError):  # the file system has no direct I/O, or descriptors are short
            self.direct = self._open(os.O_RDONLY | os.O_DIRECT, guard)

    def _open(self, flags: int, guard: ChangeGuard) -> int:
        self._descriptors += map(os.open, [self._file.path], [flags])  # one step, so that no Ctrl-C comes between
        guard.check(self._file, os.fstat(self._descriptors[-1]))
        return self._descriptors[-1]

    def is_cached(self, offset: int, size: int) -> bool:
        """Judged by one page in the middle half of the range. `mincore` would answer only the file's owner."""
        answer = reads_at_once(self.buffered, offset + size // 4 + _any_below(size // 2 + 1))
        return self._answers_quickly if answer is None else answer

    @cached_property
    def _answers_quickly(self) -> bool:
        """FUSE and NFS cannot say what is cached, so the time that a byte takes stands for the whole file."""
        for _ in range(3):  # a cached byte is slow too if another thread takes the GIL meanwhile
            began = time.perf_counter()
            os.pread(self.buffered, 1, _any_below(self._file.size))
            if time.perf_counter() - began < _CACHED_READ:
                return True
        return False


def _close_all(descriptors: list[int]) -> None:
    with ExitStack() as closing:
        for descriptor in descriptors:
            closing.callback(os.close, descriptor)


def _any_below(limit: int) -> int:
    """Asking about a page caches it, so the next load must ask about another."""
    return _random.randrange(max(1, limit))


class FileReader(Reader):
    def __init__(self, allocator: Allocator, routes: Routes) -> None:
        self.waits = False
        self._routes = routes
        self._guard = ChangeGuard()
        self._lock = threading.Lock()
        self._recent: dict[Snapshot, _Handle] = {}
        self._alive: weakref.WeakSet[_Handle] = weakref.WeakSet()
        self._most_open = most_open(64)
        self._speedometer = Speedometer()
        self._allocator = allocator

    def read_into(self, file: Snapshot, offset: int, out: Array) -> None:
        size, done = len(out), 0
        with os_errors("read", file.path, offset):
            handle = self._recent.get(file) or self._open(file)
            if not self._wants_direct(handle, offset, size):
                _read_buffered(handle.buffered, file, offset, out)
            elif (done := self._read_while_direct(handle, offset, out)) < size:
                with self._speedometer.timing(size - done):
                    _read_buffered(handle.buffered, file, offset + done, out[done:])
        _notice_zeros(file, offset, out)
        self._routes.taken["direct"] += done
        self._routes.taken["buffered"] += size - done

    def scatter(self, file: Snapshot, start: int, stop: int, outs: Sequence[Any]) -> bool:
        with os_errors("read", file.path, start):
            handle = self._recent.get(file) or self._open(file)
            if len(outs) > _MOST_BUFFERS or self._wants_direct(handle, start, stop - start):
                return False
            if os.preadv(handle.buffered, outs, start) != stop - start:
                return False
        self._routes.taken["buffered"] += stop - start
        for out in outs:
            _notice_zeros(file, start, out)
            start += out.nbytes
        return True

    def read_rows(self, file: Snapshot, offset: int, out: Array, row: int, stride: int) -> None:
        """The page cache holds the range meanwhile, so that storage delivers it once."""
        if self._routes.io == "direct":
            return self.read_into(file, offset, out)
        row, stride = (row, stride) if _SHORTEST_ROW <= row < stride else (len(out), len(out))
        rows = np.ndarray(((len(out) - row) // stride + 1, row), np.uint8, out, 0, (stride, 1))
        with os_errors("read", file.path, offset):
            handle = self._recent.get(file) or self._open(file)
            self.waits = waits = not handle.is_cached(offset, len(out))
            for start in range(0, len(out), _ADVISED) if waits else ():
                os.posix_fadvise(handle.buffered, offset + start, _ADVISED, os.POSIX_FADV_WILLNEED)
            for number, each in enumerate(rows):
                _read_buffered(handle.buffered, file, offset + number * stride, each)
        self._routes.taken["buffered"] += rows.size
        if len(rows) == 1:
            _notice_zeros(file, offset, out)
        elif file.check_zeros:
            for blank in np.flatnonzero(~rows[:, :_SHORTEST_ROW].any(axis=1)).tolist():
                file.check_zeros(offset + blank * stride)

    def watch(self, file: Snapshot) -> None:
        self._guard.watch(file)

    def confirm(self, file: Snapshot) -> None:
        """A write changes a file's times before its bytes, so a check after a read covers that read."""
        handle = self._recent.get(file)
        with os_errors("read", file.path):
            self._guard.check(file, os.fstat(handle.buffered) if handle else None)

    def close(self, succeeded: bool) -> None:
        handles = list(self._alive)  # otherwise they would close in finalizers, which swallow a Ctrl-C
        self._recent.clear()
        with ExitStack() as closing:
            closing.callback(self._guard.close)
            for handle in handles:
                closing.callback(handle.close)
            if succeeded:
                self._guard.check_all()

    def _open(self, file: Snapshot) -> _Handle:
        with self._lock:
            if file not in self._recent:
                if len(self._recent) >= self._most_open:
                    del self._recent[next(iter(self._recent))]
                self._alive.add(handle := _Handle(file))
                handle.open(self._guard)
                self._recent[file] = handle
            return self._recent[file]

    def _wants_direct(self, handle: _Handle, offset: int, size: int) -> bool:
        """Whether a range is a candidate for direct reads. This also notes whether it has to be waited for."""
        cached = self._routes.io != "direct" and handle.is_cached(offset, size)
        self.waits = not cached
        return not cached and size >= _DIRECT_FROM if self._routes.io == "auto" else self._routes.io == "direct"

    def _read_while_direct(self, handle: _Handle, offset: int, out: Array) -> int:
        """Read past the page cache for as long as that works and is wanted. Gives the number of bytes."""
        # Into small pages that lie scattered, a disk delivers at half its speed. Those are filled through a buffer.
        size, lead = len(out), offset % PAGE
        in_place = size >= _DIRECT_FROM and in_huge_pages(out)
        step = lead + size if in_place else even_step(lead + size, _BOUNCE)
        for start in range(-lead, size, step):
            done, wanted = max(start, 0), self._speedometer.fast or self._routes.io == "direct"
            if not (wanted and self._read_direct(handle, offset + done, out[done : start + step], in_place)):
                return done
        return size

    def _read_direct(self, handle: _Handle, offset: int, out: Array, in_place: bool) -> bool:
        """Read past the page cache. False if that cannot be done."""
        if (descriptor := handle.direct) is None:
            return False
        try:
            with self._speedometer.timing(len(out)):
                if in_place:
                    return _read_in_place(descriptor, offset, out)
                return _read_through(self._allocator.buffer(_BOUNCE), descriptor, offset, out)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EFAULT):  # blocks larger than a page; device-mapped memory
                raise
            handle.direct = None
            return False


def read_once(file: Snapshot, offset: int, out: Array) -> None:
    """A lone, short read, which would be over before a `FileReader` was set up."""
    with os_errors("read", file.path, offset), open(file.path, "rb", buffering=0) as stream:
        os.posix_fadvise(descriptor := stream.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        (guard := ChangeGuard()).check(file, os.fstat(descriptor))
        _read_buffered(descriptor, file, offset, out)
        guard.check(file, os.fstat(descriptor))
    _notice_zeros(file, offset, out)


def _notice_zeros(file: Snapshot, offset: int, out: Array) -> None:
    """Show the file's format where bytes that were read have a page of zeros. It may know them for a gap."""
    if file.check_zeros and (last := out.nbytes - PAGE) >= 0:
        words = (data := raw(out)).data[: last - last % 8 + 8].cast("Q")[:: _ZERO_STRIDE // 8]
        for start in range(0, last + 1, _ZERO_STRIDE) if 0 in words else ():
            if not data[start : start + PAGE].any():
                file.check_zeros(offset + start)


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


def _read_buffered(descriptor: int, file: Snapshot, offset: int, out: Array) -> None:
    done = os.preadv(descriptor, [out.data], offset)
    while done < len(out):
        if not (count := os.preadv(descriptor, [out[done:].data], offset + done)):
            raise LoaderError(f"{file.path} was cut short while loading: it ends before byte {offset + len(out)}")
        done += count
