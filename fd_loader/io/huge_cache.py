"""Filling the page cache a huge page at a time.

Reads without read-ahead cache small pages, on which the cores spend longer than a fast disk does. A fault in a mapping
caches a huge one, where the file system can. But the kernel marks that page, and reads ahead, perhaps into other ranks'
bytes, when a read meets the mark. It only drops the mark if the read is short, comes through another open file, and
finds the device's whole read-ahead window cached.
"""

from __future__ import annotations

import mmap
import os
from functools import cache
from pathlib import Path

from fd_loader.io.libc import PAGE, Mapping

HUGE_PAGE = 2 << 20
_MADV_POPULATE_READ = 22


class HugeCache:
    """For one open file. It never reports a failure: the read that follows does the work, or names the cause."""

    def __init__(self, descriptor: int, size: int) -> None:
        self._descriptor = descriptor
        self._mapping: Mapping | None = None
        if _read_ahead(os.fstat(descriptor).st_dev) < HUGE_PAGE:
            try:
                with open(f"/proc/self/fd/{descriptor}", "rb", buffering=0) as reopened:
                    self._mapping = Mapping(reopened.fileno(), size)
            except OSError:  # descriptors are short
                return
            # Without the second advice, a fault would read the next huge page too.
            if not (self._mapping.advise(mmap.MADV_HUGEPAGE) and self._mapping.advise(mmap.MADV_RANDOM)):
                self.close()

    def fetch(self, offset: int) -> None:
        """Cache the huge page that starts at `offset`."""
        if self._mapping and self._mapping.advise(_MADV_POPULATE_READ, offset, PAGE):
            self._mapping.advise(mmap.MADV_DONTNEED, offset, HUGE_PAGE)  # or it counts as our memory
            os.pread(self._descriptor, 1, offset)  # drops the mark

    def close(self) -> None:
        if self._mapping:
            self._mapping.close()
            self._mapping = None


@cache
def _read_ahead(device: int) -> float:
    """A device's window in bytes, or infinity if it does not tell."""
    number = f"{os.major(device)}:{os.minor(device)}"
    for folder in (f"class/bdi/{number}", f"dev/block/{number}/../bdi"):  # a partition has its disk's
        if os.path.exists(setting := Path("/sys", folder, "read_ahead_kb")):
            return int(setting.read_text()) << 10
    return float("inf")
