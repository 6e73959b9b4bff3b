"""A file as it was when its header was read."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from fd_loader.errors import LoaderError, os_errors


@dataclass(frozen=True, eq=False)
class File:
    """Holds no descriptor, so a plan can outlive any number of loads and cross a fork."""

    path: Path
    stat: os.stat_result

    @property
    def size(self) -> int:
        return self.stat.st_size

    def check_unchanged(self, now: os.stat_result) -> None:
        then = self.stat
        if (now.st_ino, now.st_size, now.st_mtime_ns) != (then.st_ino, then.st_size, then.st_mtime_ns):
            raise LoaderError(f"{self.path} was changed or replaced after the checkpoint was opened; open it again")


@contextmanager
def opened(path: Path) -> Iterator[tuple[File, BinaryIO]]:
    """Open a file to read its header, without the kernel reading ahead into weights that we may not want."""
    with os_errors("read", path):
        if not stat.S_ISREG(path.stat().st_mode):  # opening a pipe would block
            raise LoaderError(f"{path} is not a regular file")
        with path.open("rb") as stream:
            os.posix_fadvise(stream.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            yield File(path.absolute(), os.fstat(stream.fileno())), stream
