"""Filling allocated destinations, each by the shortest route to where it lives."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import closing
from contextvars import copy_context
from queue import SimpleQueue
from threading import Event
from typing import TypeVar

import numpy as np

from fd_loader.checkpoint.writing import SlabObserver
from fd_loader.errors import LoaderError
from fd_loader.host.memory import Array, MiB
from fd_loader.host.progress import Advance, Progress, reporting
from fd_loader.loading import paddle_side
from fd_loader.loading.gpu.driver import CudaDriver
from fd_loader.loading.gpu.ring import upload as upload_through_ring
from fd_loader.pipeline.executor import Pipeline
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.overflow import naming_overflows
from fd_loader.pipeline.windows import Job, windows

UPLOAD_VARIABLE = "FD_LOADER_UPLOAD"
_SLAB = 32 * MiB
_T = TypeVar("_T")


def fill(
    jobs: Sequence[Job], filler: Filler, threads: int | None, progress: Progress, upload: str | None = None
) -> None:
    """Host memory is read into directly. A device is copied to by Paddle, or, if `upload` says so, by the ring."""
    use_ring = wants_ring(upload)
    on_host: list[Job] = []
    on_cuda: defaultdict[int, list[Job]] = defaultdict(list)
    elsewhere: list[Job] = []
    for name, tensor, out in jobs:
        if 0 in tensor.shape:
            continue
        memory = out
        if not isinstance(out, np.ndarray):
            paddle_side().materialize(name, out)
            memory = paddle_side().host_memory(out)
        if memory is not None:
            on_host.append((name, tensor, memory))
        elif use_ring and (device := paddle_side().cuda_device(out)) is not None:
            on_cuda[device].append((name, tensor, out.data_ptr()))
        else:
            elsewhere.append((name, tensor, out))
    drivers = {device: CudaDriver(device) for device in on_cuda}

    total = sum(tensor.nbytes for _, tensor, _ in jobs)
    with naming_overflows(job[:2] for job in jobs), reporting(progress, "Loading", total) as advance:
        if on_host:
            _read_in_place(on_host, filler, threads, advance)
        for device, transfers in on_cuda.items():
            stream = paddle_side().cuda_stream(device)
            upload_through_ring(transfers, drivers[device], stream, filler, threads=threads, advance=advance)
        if elsewhere:
            _copy_with_paddle(elsewhere, filler, threads, advance)


def fill_from_writer(jobs: Sequence[Job], write: Callable[[SlabObserver], _T], advance: Advance) -> _T:
    """Fill Paddle tensors with the slabs that `write` shows to its observer, and give its result.

    It runs on another thread, since only this one has the caller's device and stream.
    """
    targets = {name: out for name, _, out in jobs}
    for name, out in targets.items():
        paddle_side().materialize(name, out)
    copies: SimpleQueue[tuple[str, int, Array, Event] | None] = SimpleQueue()
    stopped = Event()

    def hand_over(name: str, offset: int, slab: Array) -> None:
        copies.put((name, offset, slab, copied := Event()))
        while not copied.wait(0.1):  # the slab counts against the writer's budget until it is copied
            if stopped.is_set():
                raise CancelledError

    with ThreadPoolExecutor(1, "fd_loader") as pool:
        try:
            writing = pool.submit(copy_context().run, write, hand_over)
            writing.add_done_callback(lambda _: copies.put(None))
            for name, offset, slab, copied in iter(copies.get, None):
                if name in targets and slab.size:  # a tied parameter has one job for its two names
                    paddle_side().copy_in(targets[name], offset // slab.itemsize, slab)
                    advance(slab.nbytes)
                copied.set()
        finally:
            stopped.set()
    return writing.result()


def wants_ring(upload: str | None) -> bool:
    choice = (os.environ.get(UPLOAD_VARIABLE) or "paddle") if upload is None else upload
    if choice not in ("paddle", "ring"):
        raise LoaderError(
            f'{UPLOAD_VARIABLE if upload is None else "upload"} must be "paddle" or "ring", not {choice!r}'
        )
    return choice == "ring"


def _read_in_place(jobs: Sequence[Job], filler: Filler, threads: int | None, advance: Advance) -> None:
    parts = [(w.job[2] if w.is_whole else w.job[2][w.slices], w.tensor) for w in windows(jobs, None)]
    filler.expect(tensor for _, tensor in parts)
    Pipeline(
        parts,
        filler,
        allocate=lambda batch: batch.keys,
        finish=lambda batch: advance(batch.nbytes),
        threads=threads,
        memory_limit=1 << 62,  # the destinations exist already
    ).run()


def _copy_with_paddle(jobs: Sequence[Job], filler: Filler, threads: int | None, advance: Advance) -> None:
    """Threads read ahead while this one, whose device and stream are the caller's, makes blocking copies."""
    parts = [(window, window.tensor) for window in windows(jobs, _SLAB)]
    filler.expect(tensor for _, tensor in parts)
    with closing(Pipeline(parts, filler, threads=threads).in_order()) as batches:
        for batch in batches:
            for window, array in zip(batch.keys, batch.arrays, strict=True):
                if window.is_whole:
                    paddle_side().copy_whole(window.job[2], array)
                elif window.is_contiguous and window.job[2].is_contiguous():
                    paddle_side().copy_in(window.job[2], window.offset // array.itemsize, array)
                else:
                    paddle_side().assign(window.job[2], window.slices, array)
            advance(batch.nbytes)
