"""Telling fast storage from slow while reading it."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_FAST = 2.5e9  # bytes a second; about what buffered reads keep up with
_GRACE = 0.04  # seconds of waiting that are not yet held against the storage
_FIRST_BAN = 1.0  # seconds
_PARDON = 0.12  # the share of a ban that must be earned to end it; bans thus outgrow a throttled disk's bursts


class Speedometer:
    """Judges storage by the time for which cold reads were outstanding and the cores had nothing to do.

    Any disk stalls now and then, so a verdict of slow ends as soon as reads through the page cache prove it wrong.
    Those may be slow for reasons of their own, so it also lapses, after twice as long each time it is confirmed.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._cores = len(os.sched_getaffinity(0))
        self._in_flight = 0
        self._idle_clock = 0.0
        self._credit = _GRACE
        self._ban = 0.0
        self._banned_until = 0.0

    @property
    def fast(self) -> bool:
        return time.perf_counter() >= self._banned_until

    @contextmanager
    def timing(self, size: int) -> Iterator[None]:
        """Around a read of `size` bytes from storage."""
        self._account(1, 0)
        try:
            yield
        finally:
            self._account(-1, size)

    def _account(self, change: int, size: int) -> None:
        with self._lock:
            now = time.perf_counter()
            idle_clock = now - time.process_time() / self._cores
            waited = idle_clock - self._idle_clock if self._in_flight else 0.0
            credit = self._credit + size / _FAST - waited
            if now < self._banned_until:
                self._credit = max(_GRACE, credit)
                if credit >= _PARDON * self._ban:
                    self._banned_until, self._credit = now, _GRACE
            elif credit > 0:
                # Credit is not saved up, so that storage which allows bursts is found out at its first stall.
                self._credit = min(_GRACE, credit)
            else:
                self._ban = 2 * self._ban if now < self._banned_until + self._ban else _FIRST_BAN
                self._banned_until, self._credit = now + self._ban, _GRACE
            self._idle_clock = idle_clock
            self._in_flight += change
