"""Making sure that all the bytes of one load come from the files whose headers were read.

Any write moves a file's change time, which cannot be set back. But so do `chmod`, `chown` and a new hard link, and a
writer may do one of those as well. So they are excused only when it is certain that no write went with them.
That takes an inotify watch, and without one the load is refused.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable
from operator import attrgetter

from fd_loader.errors import LoaderError, os_errors
from fd_loader.host.forks import after_fork
from fd_loader.storage.files import File, opened
from fd_loader.storage.inotify import Inotify

_version = attrgetter("st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")
_content = attrgetter("st_size", "st_mtime_ns")
_attributes = attrgetter("st_mode", "st_uid", "st_gid", "st_nlink")
_EVENT_DELAY = 0.02  # seconds; the kernel reports a change just after it shows


class ChangeGuard:
    """Over one load, for any number of threads."""

    def __init__(self) -> None:
        self._began = time.time_ns()
        self._accepted: dict[File, os.stat_result] = {}
        self._lock = threading.Lock()
        self._inotify: Inotify | None = None
        self._watched: set[File] = set()

    def watch(self, files: Iterable[File]) -> None:
        """Check files ahead of a long load, and let it outlive a change to their attributes."""
        for file in set(files) - self._watched:
            if not file.checksummed:
                if self._inotify is None:
                    self._inotify = Inotify()
                    after_fork(self, ChangeGuard._renew)
                self._inotify.add(file)
                self.check(file)
                self._watched.add(file)

    def check(self, file: File, seen: os.stat_result | None = None) -> None:
        """Against an open descriptor's status, or else against whatever has the file's name now."""
        if file.checksummed:
            return
        if file.faults:
            raise LoaderError(file.faults[0])
        if seen is None:
            with os_errors("read", file.path):
                seen = file.path.stat()
        if _version(seen) == _version(self._accepted.get(file, file.stat)):
            self._accepted.setdefault(file, seen)
            return
        with self._lock, opened(file.path) as (now, _):
            if not (_content(seen) == _content(file.stat) and self._is_same(file, now)):
                raise LoaderError(f"{file.path} was changed or replaced after the checkpoint was opened; open it again")
            self._accepted[file] = now.stat

    def check_all(self) -> None:
        for file in list(self._accepted):
            self.check(file)

    def close(self) -> None:
        if inotify := self._inotify:
            self._inotify = None
            self._watched.clear()
            inotify.close()

    def _is_same(self, file: File, now: File) -> bool:
        before = self._accepted.get(file, file.stat)
        if _content(now.stat) != _content(before) or now.tail != file.tail:
            return False
        if now.stat.st_ctime_ns == before.st_ctime_ns:  # a FUSE mount has forgotten the inode's number
            return True
        if now.stat.st_ino != before.st_ino or _attributes(now.stat) == _attributes(before):
            return False
        if file not in self._accepted and now.stat.st_ctime_ns < self._began:  # there are no older bytes to mix with
            return True
        time.sleep(min(_EVENT_DELAY, max(0, _EVENT_DELAY - (time.time_ns() - now.stat.st_ctime_ns) / 1e9)))
        return file in self._watched and self._inotify is not None and self._inotify.saw_only_attributes(file)

    def _renew(self) -> None:
        """The events are the parent's to read."""
        self._lock = threading.Lock()
        self._inotify = None
        self._watched.clear()
