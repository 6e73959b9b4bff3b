"""The calls that move a plan's bytes into memory."""

from __future__ import annotations

from collections.abc import Generator, Mapping
from contextlib import closing
from typing import Any

import numpy as np

from fd_loader.checkpoint.order import Named, in_order
from fd_loader.errors import LoaderError
from fd_loader.host.progress import Progress, reporting
from fd_loader.loading import paddle_side
from fd_loader.loading.filling import fill
from fd_loader.loading.targets import match
from fd_loader.pipeline.executor import Pipeline
from fd_loader.pipeline.filler import Filler, Observer
from fd_loader.pipeline.overflow import naming_overflows
from fd_loader.tensor.block_types import as_bytes, travels_as_bytes


def stream(
    tensors: Mapping[str, Any],
    *,
    framework: str = "paddle",
    threads: int | None = None,
    memory_limit: int | None = None,
    io: str | None = None,
    progress: Progress = None,
    observer: Observer | None = None,
) -> Generator[tuple[str, Any], None, None]:
    """`(name, tensor)` pairs in natural order, read ahead by up to `threads` threads within `memory_limit` bytes.

    Each tensor is the caller's to keep and to write to. One that is larger than the limit is read on its own.
    Closing or dropping the iterator ends its threads and closes its files. `io` is "auto", "direct" (past the page
    cache) or "buffered" (through it). The default is the variable FD_LOADER_IO, and then "auto".
    """
    named = deliverable(in_order(tensors), framework)
    wrap = np.asarray if framework == "numpy" else paddle_side().from_numpy
    filler = Filler(observer, io=io)
    pipeline = Pipeline(named, filler, threads=threads, memory_limit=memory_limit)

    def pairs() -> Generator[tuple[str, Any], None, None]:
        total = sum(tensor.nbytes for _, tensor in named)
        with (
            filler,
            naming_overflows(named),
            reporting(progress, "Loading", total) as advance,
            closing(pipeline.in_order()) as batches,
        ):
            filler.expect(tensor for _, tensor in named)
            for batch in batches:
                advance(batch.nbytes)
                yield from zip(batch.keys, map(wrap, batch.arrays), strict=True)

    return pairs()


def load(
    tensors: Mapping[str, Any],
    *,
    framework: str = "paddle",
    device: Any = None,
    threads: int | None = None,
    io: str | None = None,
    progress: Progress = None,
    upload: str | None = None,
) -> dict[str, Any]:
    """All the tensors, in natural order, each owning its memory: on the CPU, or on a Paddle `device` ("gpu:0").

    `upload` is how they reach an NVIDIA GPU: by "paddle"'s own copy, or through a "ring" of pinned memory. The
    default is the variable FD_LOADER_UPLOAD, and then "paddle".
    """
    named = deliverable(in_order(tensors), framework)
    with Filler(io=io) as filler:
        return deliver(named, filler, framework, place_of(framework, device), threads, progress, upload)


def load_into(
    target: Any,
    tensors: Mapping[str, Any],
    *,
    threads: int | None = None,
    io: str | None = None,
    progress: Progress = None,
    upload: str | None = None,
) -> None:
    """Fill a `paddle.nn.Layer`, or a mapping of Paddle tensors or NumPy arrays, in place.

    Names, shapes and types must all agree, which is checked before any byte moves. Tied parameters need only one
    of their names. Those built under `paddle.LazyGuard` are allocated on the current device. `upload` is as
    for `load`.
    """
    matched = match(target, in_order(tensors))
    with Filler(io=io) as filler:
        fill(matched, filler, threads, progress, upload)


def deliverable(named: Named, framework: str) -> Named:
    """The tensors in types that the framework has: Paddle takes GGUF's blocks and E8M0 scales as bytes."""
    if framework == "numpy":
        return named
    if framework != "paddle":
        raise LoaderError(f'framework must be "paddle" or "numpy", not {framework!r}')
    examples = {tensor.dtype: name for name, tensor in reversed(named)}
    for dtype, name in examples.items():
        if not travels_as_bytes(dtype):
            paddle_side().check_supported(name, dtype)
    return [(name, as_bytes(tensor)) for name, tensor in named] if any(map(travels_as_bytes, examples)) else named


def deliver(
    named: Named,
    filler: Filler,
    framework: str,
    place: Any,
    threads: int | None,
    progress: Progress,
    upload: str | None = None,
) -> dict[str, Any]:
    """New tensors, filled, for what is `deliverable` and at a `place_of`."""
    if place is None:
        jobs = [(name, tensor, filler.empty_like(tensor)) for name, tensor in named]
    else:
        jobs = [(name, tensor, paddle_side().empty(name, tensor.shape, tensor.dtype, place)) for name, tensor in named]
    fill(jobs, filler, threads, progress, upload)
    wraps = framework == "paddle" and place is None
    return {name: paddle_side().from_numpy(out) if wraps else out for name, _, out in jobs}


def place_of(framework: str, device: Any) -> Any:
    """The Paddle place to allocate on, or None for host memory."""
    if device is None or (isinstance(device, str) and device == "cpu"):
        return None
    if framework == "numpy":
        raise LoaderError(f'NumPy arrays cannot be on device {device!r}; pass framework="paddle"')
    place = paddle_side().place_of(device)
    return None if paddle_side().is_host(place) else place
