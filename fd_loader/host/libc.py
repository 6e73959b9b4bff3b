"""The Linux system calls that Python does not offer in the form we need."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
from ctypes import c_int, c_int64, c_size_t, c_void_p

PAGE = mmap.PAGESIZE

# These calls return within microseconds. Handing the GIL over and back would cost more than they do.
_quick = ctypes.PyDLL(None)
_quick.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
_quick.mmap.restype = ctypes.c_ssize_t
_quick.munmap.argtypes = [c_void_p, c_size_t]
_quick.mincore.argtypes = [c_void_p, c_size_t, c_void_p]

_slow = ctypes.CDLL(None, use_errno=True)
_slow.madvise.argtypes = [c_void_p, c_size_t, c_int]
_slow.fallocate.argtypes = [c_int, c_int, c_int64, c_int64]


class Mapping:
    """A file's pages, to ask and advise the kernel about. They are never read, so they cannot raise a signal."""

    def __init__(self, descriptor: int, size: int, offset: int = 0) -> None:
        self._size = size
        self._address = _quick.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, offset)

    def holds(self, offset: int) -> bool:
        """Whether a page is cached. All are if the file cannot be mapped, or belongs to another user."""
        if self._address == -1:
            return True
        answer = ctypes.c_ubyte()
        failed = _quick.mincore(self._address + offset - offset % PAGE, 1, ctypes.byref(answer))
        return bool(failed or answer.value & 1)

    def advise(self, advice: int, size: int) -> bool:
        """Whether the kernel took this advice for the first `size` bytes."""
        return self._address != -1 and not _slow.madvise(self._address, size, advice)

    def close(self) -> None:
        if self._address != -1:
            _quick.munmap(self._address, self._size)


def reserve(descriptor: int, size: int) -> None:
    """Allocate a file's blocks ahead, so that a full disk shows at once and direct writes run in parallel.

    `os.posix_fallocate` would instead write to every block on file systems that cannot do this.
    """
    if _slow.fallocate(descriptor, 0, 0, size) and (code := ctypes.get_errno()) not in (errno.EOPNOTSUPP, errno.ENOSYS):
        raise OSError(code, os.strerror(code))
