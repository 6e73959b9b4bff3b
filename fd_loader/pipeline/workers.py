"""The threads of one pipeline: how many are worth having, and their start and end."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future

from fd_loader.host.cores import usable_cores


class Workers:
    """As many threads as cores, and more only while reads wait for storage: otherwise they just crowd the CPU's cache.

    They are new threads, or borrowed from a `pool` whose owner has many jobs, each too short to start its own.
    """

    def __init__(self, most: int, pool: Executor | None) -> None:
        self.size = 0
        self._most = most
        self._pool = pool
        self._cores = usable_cores()
        self._threads: list[threading.Thread] = []
        self._borrowed: list[Future[None]] = []

    def grow(self, work: Callable[[], None], *, waits: bool, coarse: bool) -> None:
        """Put another thread to `work`, if that would help. Work that is not `coarse` would only fight for the GIL."""
        if self.size < self._most and (waits or (coarse and self.size < self._cores)):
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
        """Wait for them all. False, without waiting, if one of them calls this: that would be a deadlock."""
        if threading.current_thread() in self._threads:
            return False
        for thread in filter(threading.Thread.is_alive, self._threads):
            thread.join()
        for helping in self._borrowed:
            if not helping.cancel():
                helping.result()
        return True
