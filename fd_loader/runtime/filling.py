"""Filling allocated destinations, each by the shortest route to where it lives."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from fd_loader.io.memory import Array, MiB
from fd_loader.io.progress import Advance, Progress, reporting
from fd_loader.runtime import paddle_side
from fd_loader.runtime.targets import Job
from fd_loader.tensor.filler import Filler
from fd_loader.tensor.lazy import LazyTensor
from fd_loader.tensor.pieces import slabs
from fd_loader.tensor.pipeline import Pipeline

_SLAB = 32 * MiB


def fill(jobs: Sequence[Job], filler: Filler, threads: int | None, progress: Progress) -> None:
    """Host memory is read into directly. Any other destination is copied to from host buffers."""
    on_host: list[tuple[Array, LazyTensor]] = []
    elsewhere: list[Job] = []
    for job in jobs:
        _, tensor, out = job
        if not isinstance(out, np.ndarray) and 0 not in tensor.shape:
            paddle_side().materialize(out)
            out = paddle_side().host_memory(out)
        if out is None:
            elsewhere.append(job)
        elif 0 not in tensor.shape:
            on_host.append((out, tensor))
    with reporting(progress, "Loading", sum(tensor.nbytes for _, tensor, _ in jobs)) as advance:
        Pipeline(
            on_host,
            filler,
            allocate=lambda batch: batch.keys,
            finish=lambda batch: advance(batch.nbytes),
            threads=threads,
            memory_limit=1 << 62,  # the destinations exist already
        ).run()
        if elsewhere:
            _copy_with_paddle(elsewhere, filler, threads, advance)


def _copy_with_paddle(jobs: Sequence[Job], filler: Filler, threads: int | None, advance: Advance) -> None:
    """Threads read ahead while this one, whose device and stream are the caller's, makes blocking copies."""

    def parts() -> Iterator[tuple[tuple[Any, int | None], LazyTensor]]:
        for _, tensor, out in jobs:
            if tensor.nbytes <= _SLAB or not out.is_contiguous():
                yield (out, None), tensor
                continue
            start = 0
            for slab in slabs(tensor, _SLAB):
                yield (out, start), slab
                start += slab.nbytes // slab.dtype.itemsize

    with closing(Pipeline(parts(), filler, threads=threads).in_order()) as batches:
        for batch in batches:
            for (out, start), array in zip(batch.keys, batch.arrays, strict=True):
                if start is None:
                    paddle_side().copy_whole(out, array)
                else:
                    paddle_side().copy_in(out, start, array)
            advance(batch.nbytes)
