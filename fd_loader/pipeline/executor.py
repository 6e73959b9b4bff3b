"""The executor: threads that fill batches of tensors in order, within a budget of bytes.

Every load, stream, save and upload is this pipeline with its own `allocate` and `finish`.
"""

from __future__ import annotations

import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from fd_loader.errors import LoaderError
from fd_loader.host.cores import usable_cores
from fd_loader.host.memory import Array, MiB
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.pieces import PIECE, Request, requests
from fd_loader.tensor.lazy import LazyTensor, Output

THREADS = 16
"""Enough requests in flight to fill an NVMe disk, and enough copies to fill a memory bus."""

MEMORY_LIMIT = 256 * MiB
_SCRATCH_LIMIT = 128 * MiB

_MOST_TENSORS = 512  # in one batch, so that a stream of tiny tensors starts at once

K = TypeVar("K")


@dataclass(eq=False, slots=True)
class Batch(Generic[K]):
    """Consecutive tensors that are allocated, filled and handed on together. A key says where each belongs."""

    keys: list[K] = field(default_factory=list)
    tensors: list[LazyTensor] = field(default_factory=list)
    nbytes: int = 0
    arrays: list[Array] = field(default_factory=list)
    tasks_left: int = 0
    done: bool = False


@dataclass(slots=True)
class _Task(Generic[K]):
    batch: Batch[K]
    requests: list[Request]
    size: int = 0
    scratch: int = 0


def batched(items: Iterable[tuple[K, LazyTensor]], size: int = PIECE) -> Iterator[Batch[K]]:
    """Group small tensors into batches of up to `size` bytes. A larger tensor is a batch of its own."""
    batch: Batch[K] = Batch()
    for key, tensor in items:
        nbytes = tensor.nbytes
        if batch.keys and (batch.nbytes + nbytes > size or len(batch.keys) == _MOST_TENSORS):
            yield batch
            batch = Batch()
        batch.keys.append(key)
        batch.tensors.append(tensor)
        batch.nbytes += nbytes
    if batch.keys:
        yield batch


class Pipeline(Generic[K]):
    """One pass over `items`. Call `run`, or iterate over `in_order`.

    `allocate` gives a batch's destinations (new arrays by default) and is called in order, once the budget admits
    the batch. `finish` is called by the thread that filled its last piece, while that is still in the CPU's cache.
    """

    def __init__(
        self,
        items: Iterable[tuple[K, LazyTensor]],
        filler: Filler,
        *,
        allocate: Callable[[Batch[K]], list[Array]] | None = None,
        finish: Callable[[Batch[K]], object] | None = None,
        threads: int | None = None,
        memory_limit: int | None = None,
    ) -> None:
        self._most_workers, self._cores = positive("threads", threads, THREADS), usable_cores()
        self._workers = 0
        self._threads: list[threading.Thread] = []
        self._limit = positive("memory_limit", memory_limit, MEMORY_LIMIT)
        self._filler = filler
        self._allocate = allocate or (lambda batch: [filler.empty_like(tensor) for tensor in batch.tensors])
        self._finish = finish
        self._batches = batched(items, min(PIECE, self._limit // 4))
        self._upcoming = next(self._batches, None)

        self._lock = threading.RLock()  # the collector may close a dropped iterator on a worker that holds it
        self._room = threading.Condition(self._lock)  # workers wait here
        self._ready = threading.Condition(self._lock)  # the consumer waits here
        self._tasks: deque[_Task[K]] = deque()
        self._queue: deque[Batch[K]] | None = None  # admitted batches, if a consumer takes them in order
        self._held = 0
        self._ahead = 0  # the bytes of that queue
        self._scratch = 0
        self._idle = 0
        self._stopped = False
        self._process = os.getpid()
        self._error: BaseException | None = None

    def run(self) -> None:
        """Fill and finish every batch. The calling thread works too, so a small job starts no other."""
        try:
            self._workers = 1
            self._work()
            # Not `join`: when Ctrl-C interrupts that, CPython takes the thread for ended although it still writes.
            with self._lock:
                self._ready.wait_for(lambda: self._error or not self._held)
        finally:
            self._stop()
        if self._error:
            raise self._error

    def in_order(self) -> Generator[Batch[K], None, None]:
        """Filled batches. Each counts against the budget until the next is asked for."""
        queue: deque[Batch[K]] = deque()
        self._queue, self._process = queue, os.getpid()
        try:
            with self._lock:
                self._start_thread()
            while True:
                with self._lock:
                    while not self._error and not (queue[0].done if queue else self._upcoming is None):
                        self._ready.wait()
                    if self._error:
                        raise self._error
                    if not queue:
                        return
                    batch = queue.popleft()
                    self._ahead -= batch.nbytes
                    self._room.notify()
                yield batch
                if os.getpid() != self._process:
                    raise LoaderError("this stream's threads stayed in the process that forked; start another stream")
                with self._lock:
                    self._release(batch)
        finally:
            self._stop()

    def _work(self) -> None:
        try:
            while task := self._claim():
                self._filler.serve(task.requests)
                self._complete(task)
                del task  # it must not keep its arrays alive while this thread waits
        except BaseException as error:
            with self._lock:
                self._error = self._error or error
                self._stopped = True
                self._room.notify_all()
                self._ready.notify_all()

    def _claim(self) -> _Task[K] | None:
        with self._lock:
            while not self._stopped:
                if self._tasks:
                    if not self._scratch or self._scratch + self._tasks[0].scratch <= _SCRATCH_LIMIT:
                        task = self._tasks.popleft()
                        self._scratch += task.scratch
                        if self._tasks or self._upcoming:
                            self._recruit()
                        return task
                elif self._upcoming is None:
                    break
                elif not self._held or (self._held + self._upcoming.nbytes <= self._limit and not self._far_ahead()):
                    self._admit(self._upcoming)
                    self._upcoming = next(self._batches, None)
                    continue
                self._idle += 1
                self._room.wait()
                self._idle -= 1
            self._room.notify_all()
            return None

    def _far_ahead(self) -> bool:
        """Cached bytes are read only a little ahead, so that the consumer still finds them in the CPU's cache."""
        return not self._filler.waits and self._ahead >= PIECE * self._workers

    def _admit(self, batch: Batch[K]) -> None:
        self._held += batch.nbytes
        batch.arrays = self._allocate(batch)
        tasks = [task := _Task(batch, [])]
        for request in requests(zip(batch.tensors, batch.arrays, strict=True)):
            scratch = request.source.computation.scratch if isinstance(request.source, Output) else 0
            size = request.stop - request.start + scratch
            if task.size and task.size + size > PIECE:
                tasks.append(task := _Task(batch, []))
            task.requests.append(request)
            task.size += size
            task.scratch += scratch
        batch.tasks_left = len(tasks)
        self._tasks += tasks
        if self._queue is not None:
            self._queue.append(batch)
            self._ahead += batch.nbytes

    def _complete(self, task: _Task[K]) -> None:
        batch = task.batch
        task.requests.clear()
        with self._lock:
            self._scratch -= task.scratch
            batch.tasks_left -= 1
            if batch.tasks_left:
                return
        if self._finish:
            self._finish(batch)
        with self._lock:
            batch.done = True
            if self._queue is None:
                self._release(batch)
                if not self._held:
                    self._ready.notify()
            elif self._queue[0] is batch:
                self._ready.notify()

    def _release(self, batch: Batch[K]) -> None:
        batch.arrays = []
        self._held -= batch.nbytes
        if self._idle:
            self._room.notify()

    def _recruit(self) -> None:
        """As many threads as cores work. More help only while reads wait for storage."""
        if self._idle:
            self._room.notify()
        elif self._workers < self._most_workers and (self._workers < self._cores or self._filler.waits):
            try:
                self._start_thread()
            except RuntimeError:  # the system allows no more, and those that run can do all the work
                self._most_workers = 0

    def _start_thread(self) -> None:
        # Daemonic, so that an iterator that is never finished or closed cannot keep the interpreter from exiting.
        self._threads.append(thread := threading.Thread(target=self._work, name="fd_loader", daemon=True))
        self._workers += 1
        thread.start()

    def _stop(self) -> None:
        if sys.is_finalizing() or os.getpid() != self._process:  # the threads are gone, perhaps with the lock
            return
        with self._lock:
            self._stopped = True
            self._room.notify_all()
        if threading.current_thread() not in self._threads:  # one of them would wait for itself
            for thread in filter(threading.Thread.is_alive, self._threads):
                thread.join()
            self._tasks.clear()
            self._queue = None


def positive(name: str, value: int | None, default: int) -> int:
    if value is None:
        return default
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise LoaderError(f"{name} must be a positive whole number, not {value!r}")
    return value
