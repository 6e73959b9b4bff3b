"""The Linux system calls that Python does not offer in the form we need."""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
from ctypes import c_int, c_int64, c_size_t

PAGE = mmap.PAGESIZE
_RWF_NOWAIT = 8

# Calls through this keep the GIL. They return sooner than it could be handed over and back.
_quick = ctypes.PyDLL(None, use_errno=True)

_slow = ctypes.CDLL(None, use_errno=True)
_slow.fallocate.argtypes = [c_int, c_int, c_int64, c_int64]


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
