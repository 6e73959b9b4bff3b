"""Keeping free memory steady between runs on a virtual machine.

A hypervisor takes back memory that has lain free for seconds. While it does so, the disk stalls; and what it has taken
returns at a twentieth of the speed. Left alone, a run would pay for whatever the one before it had freed.
"""

from __future__ import annotations

import mmap
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from threading import Event

_MARGIN = 256 << 20


def appetite(work: Callable[[], object]) -> int:
    """The most free memory that `work` takes: for its result, its buffers, its processes and the page cache."""
    before, ended = _free(), Event()

    def lowest() -> int:
        least = before
        while not ended.wait(0.005):
            least = min(least, _free())
        return min(least, _free())

    with ThreadPoolExecutor(1) as watcher:
        watching = watcher.submit(lowest)
        try:
            _result = work()  # alive until the last sample
        finally:
            ended.set()
        return before - watching.result()


@contextmanager
def ready_memory(own: int, most: int) -> Iterator[None]:
    """Leave `own` bytes freshly touched and free, and hold the rest of what the greediest contender takes."""
    with _touched(most - own):
        _touched(own + _MARGIN).close()
        yield


def _touched(size: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size + 1, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_HUGEPAGE)
    for offset in range(0, size, mmap.PAGESIZE * 512):
        memory[offset] = 1
    return memory


def _free() -> int:
    """`MemFree` leaves out the pages on each core's own list, which can come to a gigabyte."""
    pages = re.findall(r"(?:pages free|count:) +(\d+)", Path("/proc/zoneinfo").read_text())
    return sum(map(int, pages)) * mmap.PAGESIZE
