"""The threads of one pipeline: how many are worth having, and their start and end."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future

_SPELL = 0.004  # seconds


class Workers:
    """At first only as many threads as cores. More help while those wait for storage, and otherwise evict their data.

    They are new threads, or borrowed from a `pool` whose owner has many jobs, each too short to start its own.
    """

    def __init__(self, most: int, pool: Executor | None) -> None:
        self.size = 0
        self._most = most
        self._pool = pool
        self._cores = len(os.sched_getaffinity(0))
        self._clock, self._used = time.perf_counter(), time.process_time()
        self._threads: list[threading.Thread] = []
        self._borrowed: list[Future[None]] = []

    def grow(self, work: Callable[[], None], *, cold: bool, coarse: bool) -> None:
        """Put another thread to `work`, if that would help. Work that is not `coarse` would only fight for the GIL."""
        # The reader cannot tell for every file whether it is cached, but idle time shows a wait of any kind.
        if self.size < self._most and (cold or (coarse and self.size < self._cores) or self._waiting()):
            try:
                self.start(work)
            except RuntimeError:  # the system allows no more, and those that run can do all the work
                self._most = 0

    def start(self, work: Callable[[], None]) -> None:
        self.size += 1
        if self._pool:
            self._borrowed.append(self._pool.submit(work))
            return
        # Daemonic, so that an iterator that is never finished or closed cannot keep the interpreter from exiting.
        thread = threading.Thread(target=work, name="fd_loader", daemon=True)
        self._threads.append(thread)
        thread.start()

    def join(self) -> bool:
        """Wait for them all. False if called by one of them, which can wait neither for itself nor those it blocks."""
        if threading.current_thread() in self._threads:
            return False
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        for helping in self._borrowed:
            if not helping.cancel():
                helping.result()
        return True

    def _waiting(self) -> bool:
        """True once for each spell in which the threads have left most of the cores that they could use unused."""
        if (elapsed := time.perf_counter() - self._clock) < _SPELL:
            return False
        used = time.process_time() - self._used
        self._clock, self._used = self._clock + elapsed, self._used + used
        return used < 0.45 * min(self.size, self._cores) * elapsed
