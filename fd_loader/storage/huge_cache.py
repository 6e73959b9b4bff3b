"""Filling the page cache a huge page at a time.

Reads without read-ahead cache small pages, on which the cores spend longer than a fast disk does. A fault in a mapping
caches a huge one, where the file system can. But the kernel flags it `PG_readahead`, and a read that meets the flag
reads ahead, perhaps into other ranks' bytes. The flag is dropped without that only if the read is short, comes through
another open file, and finds the device's whole read-ahead window cached.
"""

from __future__ import annotations

import mmap
import os
from contextlib import closing, suppress
from functools import cache
from pathlib import Path

from fd_loader.host.libc import PAGE, Mapping

HUGE_PAGE = 2 << 20
_MADV_POPULATE_READ = 22


def cache_huge_page(device: int, first: int, second: int, offset: int) -> None:
    """Cache the huge page at `offset` of a file that is open twice, the `second` time for buffered reads.

    Failure is silent: the read that follows does the work, or names the cause.
    """
    with suppress(OSError):
        if _read_ahead(device) < HUGE_PAGE:
            with closing(Mapping(first, HUGE_PAGE, offset)) as page:
                # Without the second advice, the fault would read the next huge page too.
                ready = page.advise(mmap.MADV_HUGEPAGE, HUGE_PAGE) and page.advise(mmap.MADV_RANDOM, HUGE_PAGE)
                if ready and page.advise(_MADV_POPULATE_READ, PAGE):
                    os.pread(second, 1, offset)  # drops the flag


@cache
def _read_ahead(device: int) -> float:
    """A device's window in bytes, or infinity if it does not tell."""
    number = f"{os.major(device)}:{os.minor(device)}"
    for folder in (f"class/bdi/{number}", f"dev/block/{number}/../bdi"):  # a partition has its disk's
        if os.path.exists(setting := Path("/sys", folder, "read_ahead_kb")):
            return int(setting.read_text()) << 10
    return float("inf")
