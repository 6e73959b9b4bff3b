"""Making sure that all the bytes of one load come from the files whose headers were read.

Any write moves a file's change time, which cannot be set back. But so do `chmod`, `chown` and a new hard link, and a
writer may do one of those as well. During a load they are excused only if an inotify watch saw no write.
Before one, no bytes can have been mixed, so an equal size, modification time and end of the file are enough.
"""

from __future__ import annotations

import ctypes
import os
import struct
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter
from pathlib import Path

from fd_loader.errors import LoaderError, os_errors
from fd_loader.host.forks import after_fork

_version: Callable[[os.stat_result], tuple[int, ...]] = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
_content = attrgetter("st_size", "st_mtime_ns")
_attributes = attrgetter("st_mode", "st_uid", "st_gid", "st_nlink")
_EVENT_DELAY = 0.02  # seconds by which an inotify event may follow the new status
_TAIL = 512
_MODIFY, _ATTRIB, _CLOSE_WRITE = 2, 4, 8
_EVENT = struct.Struct("iI8x")  # a watch and an event mask; no name follows, since no folder is watched
_LOST = -1  # the watch of the event that says that the queue overflowed

_libc = ctypes.CDLL(None)


@dataclass(frozen=True, eq=False)
class Snapshot:
    """A file as it was when its header was read."""

    path: Path
    stat: os.stat_result
    tail: bytes = field(repr=False)
    """Its last bytes."""
    checksummed: bool = False
    """Whoever reads it verifies the bytes, so a change to its status does not matter."""
    check_zeros: Callable[[int], None] | None = field(default=None, repr=False)
    """Raises if the zeros that were read at an offset are no tensor's values."""

    @property
    def size(self) -> int:
        return self.stat.st_size

    @property
    def version(self) -> tuple[int, ...]:
        return _version(self.stat)


def tail_of(descriptor: int, status: os.stat_result) -> bytes:
    return os.pread(descriptor, _TAIL, max(0, status.st_size - _TAIL))


class ChangeGuard:
    """Checks the files of one load, from any number of threads."""

    def __init__(self) -> None:
        self._began = time.time_ns()
        self._accepted: dict[Snapshot, os.stat_result] = {}
        self._lock = threading.Lock()
        self._inotify: Inotify | None = None

    def watch(self, file: Snapshot) -> None:
        """Let the load outlive a change to this file's attributes from now on."""
        if not self._inotify:
            self._inotify = Inotify()
            after_fork(self, ChangeGuard._renew)
        self._inotify.add(file.path)

    def check(self, file: Snapshot, seen: os.stat_result | None = None) -> None:
        """Against an open descriptor's status, or else against whatever has the file's name now."""
        if file.checksummed:
            return
        if seen is None:
            with os_errors("read", file.path):
                seen = file.path.stat()
        if _version(seen) == _version(self._accepted.get(file, file.stat)):
            self._accepted.setdefault(file, seen)
            return
        with self._lock, os_errors("read", file.path), open(file.path, "rb", 0, opener=_without_blocking) as stream:
            now = os.fstat(stream.fileno())
            same = _content(seen) == _content(now) == _content(file.stat) and tail_of(stream.fileno(), now) == file.tail
            if not (same and self._was_not_written(file, now)):
                raise LoaderError(f"{file.path} was changed or replaced after the checkpoint was opened; open it again")
            self._accepted[file] = now

    def check_all(self) -> None:
        for file in list(self._accepted):
            self.check(file)

    def close(self) -> None:
        if self._inotify:
            self._inotify.close()

    def _was_not_written(self, file: Snapshot, now: os.stat_result) -> bool:
        before = self._accepted.get(file, file.stat)
        if now.st_ctime_ns == before.st_ctime_ns:  # only the inode number is new, as happens on FUSE mounts
            return True
        if now.st_ino != before.st_ino or _attributes(now) == _attributes(before):
            return False
        if file not in self._accepted and now.st_ctime_ns < self._began:  # it changed before this load read any of it
            return True
        time.sleep(min(_EVENT_DELAY, max(0, _EVENT_DELAY - (time.time_ns() - now.st_ctime_ns) / 1e9)))
        return self._inotify is not None and self._inotify.saw_only_attributes(file.path)

    def _renew(self) -> None:
        """A forked child must not take events from the queue that it shares with its parent."""
        self._lock, self._inotify = threading.Lock(), None


def _without_blocking(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NONBLOCK)  # the file may have been replaced by a pipe


class Inotify:
    """Sees no writes by other machines, and none to a file for which the system had no watch left."""

    def __init__(self) -> None:
        self._descriptor = _libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
        self._watches: dict[Path, int] = {}
        self._events: defaultdict[int, int] = defaultdict(int)
        self.close = weakref.finalize(self, _close, self._descriptor)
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


def _close(descriptor: int) -> None:
    """The kernel frees the number at once, and then keeps whoever closed it for some 10 ms. A bare thread does that."""
    with suppress(OSError):  # it was never opened, or is closed by now
        inode, deadline, thread = os.fstat(descriptor).st_ino, time.monotonic() + _EVENT_DELAY, ctypes.c_void_p()
        if _libc.pthread_create(ctypes.byref(thread), None, _libc.close, ctypes.c_void_p(descriptor)):
            return os.close(descriptor)
        _libc.pthread_detach(thread)
        while os.fstat(descriptor).st_ino == inode and time.monotonic() < deadline:
            time.sleep(0)
