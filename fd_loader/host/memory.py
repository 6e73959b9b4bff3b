"""Host memory for tensors and buffers.

First touching memory costs more than reading a cached file into it. So a small job's memory comes from the C heap,
which has often been touched before, and a large job's from huge pages, which fault 512 times less often. What a
consumer drops during a load is handed out again.
"""

from __future__ import annotations

import contextlib
import ctypes
import math
import mmap
import threading
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fd_loader.host.forks import after_fork
from fd_loader.host.libc import PAGE

Array = NDArray[Any]
MiB = 1 << 20

_ALIGNMENT = 64  # what Paddle's own CPU allocator gives
_SMALL = 64 << 10  # below this, whole pages would waste too much
_FROM_HEAP = 24 * MiB
_ARENA = 64 * MiB
_MOST_SPARE = 192 * MiB
_SPARE_WHEN_GROWING = 32 * MiB  # the rest is given back before new memory is taken, so spares never raise the peak

_Region = tuple[mmap.mmap, int]


def address(array: Array) -> int:
    """Where a writable, contiguous, non-empty array starts; several times quicker than `array.ctypes.data`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(raw(array).data))


def raw(array: Array) -> Array:
    """The bytes of a contiguous array, sharing its memory."""
    return array.reshape(-1).view(np.uint8)


def at_address(start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """An array over host memory that someone else owns, and must keep alive."""
    size = math.prod(shape) * dtype.itemsize
    return np.ndarray(shape, dtype, _AnySize.from_address(start)) if size else np.empty(shape, dtype)


_AnySize: Any = ctypes.c_char * (1 << 46)  # one type for every size: ctypes builds and keeps a class for each


class Allocator:
    """Arrays that own their pages: each gives them back when it dies, whatever becomes of its neighbours."""

    def __init__(self, spare: int = _MOST_SPARE) -> None:
        self._lock = threading.RLock()  # an array can be collected, and so released, in the middle of any call
        self._arena: mmap.mmap | None = None
        self._used = 0
        self._heap_left = _FROM_HEAP
        self._spare: dict[int, list[_Region]] = {}
        self._spare_bytes = 0
        self._spare_limit = spare
        after_fork(self, Allocator._renew)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
        size = math.prod(shape) * dtype.itemsize
        if size >= _SMALL:
            if size > self._heap_left:
                return np.ndarray(shape, dtype, self.pages(size))
            self._heap_left -= size
        padded: Any = np.empty(size + _ALIGNMENT, np.uint8)
        return np.ndarray(shape, dtype, padded, -ctypes.addressof(ctypes.c_char.from_buffer(padded)) % _ALIGNMENT)

    def pages(self, size: int) -> Array:
        """`size` bytes within huge pages, that start on a page boundary."""
        rounded = size + -size % PAGE
        with self._lock:
            if spare := self._spare.get(rounded):
                region = spare.pop()
                self._spare_bytes -= rounded
            else:
                self._trim(max(_SPARE_WHEN_GROWING, self._spare_bytes - rounded))
                region = self._carve(rounded)
        array = np.frombuffer(region[0], np.uint8, size, region[1])
        weakref.finalize(array, self._release, region, rounded).atexit = False
        return array

    def buffer(self, size: int) -> Array:
        """Memory for bytes in transit. It comes in few sizes, so the last to be dropped is reused while still hot."""
        return np.empty(size, np.uint8) if size < _SMALL else self.pages(size + -size % MiB)[:size]

    def close(self) -> None:
        """Stop keeping memory for reuse. Arrays that were handed out stay valid."""
        with self._lock:
            self._spare_limit = 0
            self._arena = None
            self._trim(0)

    def _renew(self) -> None:
        self._lock = threading.RLock()
        self._arena = None

    def _carve(self, size: int) -> _Region:
        if size > _ARENA // 4:
            return _huge_pages(size), 0
        if self._arena is None or self._used + size > _ARENA:
            self._arena, self._used = _huge_pages(_ARENA), 0
        self._used += size
        return self._arena, self._used - size

    def _release(self, region: _Region, size: int) -> None:
        # Any thread may drop an array, at any point, so it does not wait.
        if size > self._spare_limit or not self._lock.acquire(blocking=False):
            region[0].madvise(mmap.MADV_DONTNEED, region[1], size)
            return
        try:
            self._trim(self._spare_limit - size)
            self._spare.setdefault(size, []).append(region)
            self._spare_bytes += size
        finally:
            self._lock.release()

    def _trim(self, most: int) -> None:
        if self._spare_bytes > most:
            for size in sorted(self._spare, reverse=True):
                regions = self._spare[size]
                while regions and self._spare_bytes > most:
                    arena, offset = regions.pop()
                    self._spare_bytes -= size
                    arena.madvise(mmap.MADV_DONTNEED, offset, size)


def in_huge_pages(array: Array) -> bool:
    """Whether an array is part of some allocator's `pages`."""
    owner: Any = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(getattr(owner, "obj", owner), mmap.mmap)


def _huge_pages(size: int) -> mmap.mmap:
    try:
        memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size} bytes of host memory: {error.strerror}") from None
    with contextlib.suppress(OSError):  # a kernel built without them
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory
