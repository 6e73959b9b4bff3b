"""A lock among processes that the kernel frees when its holder dies."""

from __future__ import annotations

import enum
import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fd_loader.errors import logger

log = logger(__name__)


class Lock(enum.Enum):
    HELD = enum.auto()
    BUSY = enum.auto()
    """Another process holds it."""
    UNSUPPORTED = enum.auto()
    """The file system has no locks. A marker file is no substitute: a dead process would leave it for ever."""


@contextmanager
def locking(path: Path, *, wait: bool = False, folder: bool = False) -> Iterator[Lock]:
    """Of a folder, or of a file that is made if need be."""
    descriptor = os.open(path, os.O_RDONLY if folder else os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    lock = Lock.BUSY
    try:
        yield (lock := _acquire(descriptor, wait))
    finally:
        if lock is Lock.HELD:  # closing alone would leave it with any child that was forked meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


def _acquire(descriptor: int, wait: bool) -> Lock:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        if not wait:
            return Lock.BUSY
        log.info("waiting for another process, which is building this entry")
        fcntl.flock(descriptor, fcntl.LOCK_EX)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EBADF):
            raise
        # NFS answers EBADF for a folder, which cannot be opened for writing.
        return Lock.UNSUPPORTED
    return Lock.HELD
