"""Asking the kernel whether a file was written to. Its modification time cannot tell: a writer may set that back."""

from __future__ import annotations

import ctypes
import os
import struct
import weakref
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

_MODIFY, _ATTRIB, _CLOSE_WRITE = 2, 4, 8
_EVENT = struct.Struct("iI8x")  # a watch and an event mask; no name follows, since no folder is watched
_LOST = -1  # the watch of the event that says that the queue overflowed

_libc = ctypes.CDLL(None)


class Inotify:
    """Sees no writes by other machines, and none to a file for which the system had no watch left."""

    def __init__(self) -> None:
        self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: dict[Path, int] = {}
        self._events: defaultdict[int, int] = defaultdict(int)
        self.close = weakref.finalize(self, _close, self._descriptor, self._watches, os.getpid())
        self.close.atexit = False

    def add(self, file: Path) -> None:
        if file not in self._watches:
            watch = _libc.inotify_add_watch(self._descriptor, bytes(file), _MODIFY | _ATTRIB | _CLOSE_WRITE)
            if watch >= 0:
                self._watches[file] = watch

    def saw_only_attributes(self, file: Path) -> bool:
        """Whether something changed the file's attributes since it was added, and nothing wrote to it."""
        if file not in self._watches:
            return False
        with suppress(BlockingIOError):
            while True:
                for watch, mask in _EVENT.iter_unpack(os.read(self._descriptor, 1 << 16)):
                    self._events[watch] |= mask
        return _LOST not in self._events and self._events[self._watches[file]] == _ATTRIB


def _close(descriptor: int, watches: dict[Path, int], owner: int) -> None:
    """Closing with watches left makes the kernel wait for some 10 ms. A forked child shares its parent's."""
    for watch in watches.values() if os.getpid() == owner else ():
        _libc.inotify_rm_watch(descriptor, watch)
    if descriptor >= 0:
        os.close(descriptor)
