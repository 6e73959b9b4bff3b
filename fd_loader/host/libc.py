"""The Linux system calls that Python does not offer in the form we need."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
from ctypes import c_int, c_int64, c_size_t, c_void_p

PAGE = mmap.PAGESIZE
_PAST_END = 4 << 20  # no page this far beyond the end of a file is cached
_RWF_NOWAIT = 8

# These calls return within microseconds. Handing the GIL over and back would cost more than they do.
_quick = ctypes.PyDLL(None, use_errno=True)
_quick.mmap.argtypes = [c_void_p, c_size_t, c_int, c_int, c_int, c_int64]
_quick.mmap.restype = ctypes.c_ssize_t
_quick.munmap.argtypes = [c_void_p, c_size_t]
_quick.mincore.argtypes = [c_void_p, c_size_t, c_void_p]

_slow = ctypes.CDLL(None, use_errno=True)
_slow.fallocate.argtypes = [c_int, c_int, c_int64, c_int64]


class Mapping:
    """A file's pages, to ask the kernel which are cached. They are never read, so they cannot raise a signal."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._size = size + _PAST_END
        self._address = _quick.mmap(None, self._size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        self.truthful = self._address != -1 and not self.holds(self._size - 1)
        """To a user who neither owns the file nor may write it, the kernel calls every page cached."""

    def holds(self, offset: int) -> bool:
        answer = ctypes.c_ubyte()
        failed = _quick.mincore(self._address + offset - offset % PAGE, 1, ctypes.byref(answer))
        return bool(failed or answer.value & 1)

    def close(self) -> None:
        if self._address != -1:
            _quick.munmap(self._address, self._size)


def reads_at_once(descriptor: int, offset: int) -> bool | None:
    """Whether a byte can be read without waiting, or None if the file system cannot tell. Any user may ask.

    If not, the kernel starts to fetch its page. Many builds of Python lack `os.RWF_NOWAIT`, hence the C call.
    """
    if not hasattr(_quick, "preadv2"):
        return None
    byte = ctypes.c_ubyte()
    vector = (c_size_t * 2)(ctypes.addressof(byte), 1)
    if _quick.preadv2(descriptor, vector, 1, c_int64(offset), _RWF_NOWAIT) > 0:
        return True
    return False if ctypes.get_errno() == errno.EAGAIN else None


def reserve(descriptor: int, size: int) -> None:
    """Allocate a file's blocks ahead, so that a full disk shows at once and direct writes run in parallel.

    `os.posix_fallocate` would instead write to every block on file systems that cannot do this.
    """
    if _slow.fallocate(descriptor, 0, 0, size) and (code := ctypes.get_errno()) not in (errno.EOPNOTSUPP, errno.ENOSYS):
        raise OSError(code, os.strerror(code))
