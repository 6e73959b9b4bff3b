"""Uploading through a ring of pinned memory, so that reads and copies to the GPU overlap.

The pipeline's threads read straight into the ring. The calling thread makes every CUDA call: it queues each filled
batch, and lets the pipeline go on only when few enough bytes are still being copied.

    ring   |..free..|== being copied ==|-- being read --|......free......|    wraps around
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from fd_loader.errors import LoaderError, listing, printable
from fd_loader.host.memory import Array, MiB, address
from fd_loader.host.progress import Advance
from fd_loader.loading.gpu.driver import CudaDriver, CudaError, Event
from fd_loader.pipeline.executor import Batch, Pipeline
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.pieces import PIECE
from fd_loader.pipeline.windows import Job, Window, windows
from fd_loader.tensor.lazy import LazyTensor

READ_AHEAD = 64 * MiB
"""A piece for each of the pipeline's threads."""

_ALIGNMENT = 64
_FAULTS = (LoaderError, MemoryError, OSError, KeyboardInterrupt)


def upload(
    jobs: Sequence[Job],
    driver: CudaDriver,
    stream: int,
    filler: Filler,
    *,
    threads: int | None = None,
    advance: Advance = lambda count: None,
    read_ahead: int = READ_AHEAD,
) -> None:
    """Fill device memory in order with the stream's other work. When this returns or raises, no copy is pending.

    A job's destination is the address of contiguous memory on the device.
    """
    parts = [(each, each.tensor) for each in windows(jobs, min(PIECE, read_ahead // 4)) if each.tensor.nbytes]
    if not parts:
        return
    filler.expect(tensor for _, tensor in parts)
    with ExitStack() as resources:
        with _blaming([parts[0][0]]):
            ring = _Ring([slab.nbytes for _, slab in parts], read_ahead, filler)
            resources.enter_context(driver.current())
            resources.enter_context(ring.pinned(driver))
        copies = resources.enter_context(closing(_Copies(driver, stream, advance)))
        pipeline = Pipeline(parts, filler, allocate=ring.allocate, threads=threads, memory_limit=ring.reading)
        batches = resources.enter_context(closing(pipeline.in_order()))
        for batch in _explained(batches, ring.admitted, filler):
            copies.queue(batch)
            copies.settle(ring.copying)
        copies.settle(0)


class _Ring:
    """Hands out memory in a circle, and is long enough never to catch up with bytes that are in use.

    Those are at most `reading` bytes that the pipeline holds and `copying` bytes that it has let go of. Between
    them lie alignment, and the end of the ring where one slab did not fit.
    """

    def __init__(self, sizes: Sequence[int], read_ahead: int, filler: Filler) -> None:
        largest = max(sizes)  # more than a piece only where cutting would repeat a read or a computation
        self.reading = max(read_ahead, 2 * largest)
        self.copying = self.reading // 2
        padding = sum(-size % _ALIGNMENT for size in sizes)
        self.admitted: deque[Batch[Window]] = deque()
        # Our own pages rather than the driver's: they stay mapped for as long as any array refers to them.
        self._memory = filler.allocator.pages(min(sum(sizes), self.reading + self.copying + largest) + padding)
        self._next = 0

    @contextmanager
    def pinned(self, driver: CudaDriver) -> Iterator[None]:
        with ExitStack() as stack:
            try:
                stack.enter_context(driver.pinned(address(self._memory), len(self._memory)))
            except CudaError as error:
                way_out = 'free some host memory, or pass upload="paddle"'
                raise CudaError(f"pinning {len(self._memory)} bytes: {error}; {way_out}") from error
            yield

    def allocate(self, batch: Batch[Window]) -> list[Array]:
        self.admitted.append(batch)
        return [self._take(tensor) for tensor in batch.tensors]

    def _take(self, tensor: LazyTensor) -> Array:
        size = tensor.nbytes
        start = self._next if self._next + size <= len(self._memory) else 0
        self._next = start + size + -size % _ALIGNMENT
        return np.ndarray(tensor.shape, tensor.dtype, self._memory, start)


@dataclass(frozen=True)
class _Pending:
    event: Event
    targets: Sequence[Window]
    nbytes: int


class _Copies:
    """The batches that are queued on a stream, oldest first, each followed by an event."""

    def __init__(self, driver: CudaDriver, stream: int, advance: Advance) -> None:
        self._driver = driver
        self._stream = stream
        self._advance = advance
        self._pending: deque[_Pending] = deque()
        self._nbytes = 0
        self._events = ExitStack()
        self._spare: list[Event] = []

    def queue(self, batch: Batch[Window]) -> None:
        for target, array in zip(batch.keys, batch.arrays, strict=True):
            try:
                self._copy(target, array)
            except _FAULTS as error:
                raise _failure([target], error) from error
        with _blaming(batch.keys):
            event = self._spare.pop() if self._spare else self._events.enter_context(self._driver.event())
            self._driver.record(event, self._stream)
        self._pending.append(_Pending(event, batch.keys, batch.nbytes))
        self._nbytes += batch.nbytes

    def _copy(self, window: Window, array: Array) -> None:
        _, whole, start = window.job
        if window.is_contiguous:
            self._driver.copy(start + window.offset, address(array), array.nbytes, self._stream)
        else:
            pitch, width = (each.shape[-1] * array.itemsize for each in (whole, window.tensor))
            rows = array.nbytes // width
            self._driver.copy_rows(start + window.offset, pitch, address(array), width, rows, self._stream)

    def settle(self, limit: int) -> None:
        """Wait until at most `limit` bytes are still to be copied."""
        while self._nbytes > limit:
            oldest = self._pending.popleft()
            with _blaming(oldest.targets):
                self._driver.wait(oldest.event)
                self._advance(oldest.nbytes)
            self._spare.append(oldest.event)
            self._nbytes -= oldest.nbytes

    def close(self) -> None:
        with self._events, suppress(CudaError):  # a stream that cannot be drained has stopped copying
            self._driver.drain(self._stream)


def _explained(
    batches: Iterator[Batch[Window]], admitted: deque[Batch[Window]], filler: Filler
) -> Iterator[Batch[Window]]:
    """The pipeline's batches, with its failures, which name only a file, traced to a tensor."""
    try:
        for batch in batches:
            admitted.popleft()
            yield batch
    except _FAULTS as error:
        # Threads take work in order and finish what they took, so the first unfinished batch is one that failed.
        # An interrupt leaves none, and is put down to the batch that was waited for.
        failed = next((batch for batch in admitted if not batch.done), admitted[0] if admitted else None)
        if failed is None:
            raise
        several = len(failed.keys) > 1 and isinstance(error, LoaderError)
        raise _failure(_unreadable(failed, filler) if several else failed.keys, error) from error


def _unreadable(batch: Batch[Window], filler: Filler) -> Sequence[Window]:
    """Small tensors are read together, so only reading them apart tells which is at fault."""
    for target, tensor in zip(batch.keys, batch.tensors, strict=True):
        try:
            filler.fetch(tensor)
        except LoaderError:
            return [target]
    return batch.keys


@contextmanager
def _blaming(targets: Sequence[Window]) -> Iterator[None]:
    try:
        yield
    except _FAULTS as error:
        raise _failure(targets, error) from error


def _failure(targets: Sequence[Window], error: BaseException) -> BaseException:
    names = listing(dict.fromkeys(window.job[0] for window in targets))
    if isinstance(error, KeyboardInterrupt):
        return KeyboardInterrupt(f"interrupted while uploading {printable(names)}")
    return LoaderError(f"cannot upload {names}: {str(error) or 'out of host memory'}")
