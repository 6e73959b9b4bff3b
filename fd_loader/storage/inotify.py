"""The kernel's word on whether a file was written to, which its times cannot give: a writer may set those back."""

from __future__ import annotations

import ctypes
import os
import struct
import weakref
from collections import defaultdict
from contextlib import suppress

from fd_loader.storage.files import File

_MODIFY, _ATTRIB, _CLOSE_WRITE = 2, 4, 8
_EVENT = struct.Struct("iI8x")  # a watch and what befell it; only a folder's events go on with a name
_LOST = -1  # the watch of the event that says that the queue overflowed

_libc = ctypes.CDLL(None)


class Inotify:
    """Knows nothing of a file if the system has no watch left for it, or of what another machine does."""

    def __init__(self) -> None:
        self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: dict[File, int] = {}
        self._events: defaultdict[int, int] = defaultdict(int)
        self.close = weakref.finalize(self, _close, self._descriptor)
        self.close.atexit = False

    def add(self, file: File) -> None:
        watch = _libc.inotify_add_watch(self._descriptor, bytes(file.path), _MODIFY | _ATTRIB | _CLOSE_WRITE)
        if watch >= 0:
            self._watches[file] = watch

    def saw_only_attributes(self, file: File) -> bool:
        """Whether something changed the file's attributes since it was added, and nothing wrote to it."""
        if file not in self._watches:
            return False
        with suppress(BlockingIOError):
            while True:
                for watch, mask in _EVENT.iter_unpack(os.read(self._descriptor, 1 << 16)):
                    self._events[watch] |= mask
        return _LOST not in self._events and self._events[self._watches[file]] == _ATTRIB


def _close(descriptor: int) -> None:
    if descriptor >= 0:
        os.close(descriptor)
