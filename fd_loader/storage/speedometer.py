"""Telling fast storage from slow while reading it."""

from __future__ import annotations

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fd_loader.host.cores import usable_cores

_FAST = 2.5e9  # bytes a second; about what reads through the page cache keep up with
_SLOW_LAG = 0.04  # seconds behind that pace at which storage counts as slow
_MOST_LAG = 0.2  # more than one burst of a throttled disk makes up, and little enough to forget a stall
_INTERVAL = 0.02  # seconds between two judgements


class Speedometer:
    """Keeps track of how far storage lags behind `_FAST` while uncached reads are outstanding.

    Time that the cores spend working is not held against it. What it delivers to other processes counts in its
    favour, so that eight ranks judge a disk as one does.
    """

    def __init__(self) -> None:
        self.fast, self._cores = True, usable_cores()
        self._lock = threading.Lock()
        self._in_flight = self._own_bytes = 0
        self._idle_clock = self._judged_at = self._lag = 0.0
        self._machine_bytes: int | None = None

    @contextmanager
    def timing(self, size: int) -> Iterator[None]:
        """Around a read of `size` bytes from storage."""
        self._account(1, 0)
        try:
            yield
        finally:
            self._account(-1, size)

    def _account(self, started: int, size: int) -> None:
        with self._lock:
            now = time.perf_counter()
            idle_clock = now - time.process_time() / self._cores
            self._lag += idle_clock - self._idle_clock if self._in_flight else 0
            self._idle_clock = idle_clock
            self._in_flight += started
            self._own_bytes += size
            if now < self._judged_at + _INTERVAL:
                return
            self._judged_at = now
        total = _read_by_machine()  # without the lock, at which every reading thread would wait
        with self._lock:
            delivered = max(self._own_bytes, total - (self._machine_bytes or total))
            self._lag = min(_MOST_LAG, max(0, self._lag - delivered / _FAST))
            self.fast, self._machine_bytes, self._own_bytes = self._lag < _SLOW_LAG, total, 0


def _read_by_machine() -> int:
    """The bytes that all processes have read from local disks. Network storage is not counted."""
    with suppress(OSError, IndexError):
        return int(re.findall(rb"pgpgin (\d+)", Path("/proc/vmstat").read_bytes())[0]) << 10
    return 0
