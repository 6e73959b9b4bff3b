"""The calls that move a plan's bytes into memory."""

from __future__ import annotations

from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

from fd_loader.errors import LoaderError
from fd_loader.io.memory import Array
from fd_loader.io.progress import Progress, reporting
from fd_loader.io.reader import Observer
from fd_loader.runtime import paddle_side
from fd_loader.runtime.filling import fill
from fd_loader.runtime.targets import match
from fd_loader.tensor.filler import Filler
from fd_loader.tensor.lazy import LazyTensor
from fd_loader.tensor.order import in_order
from fd_loader.tensor.pipeline import Pipeline


def stream(
    tensors: Mapping[str, Any],
    *,
    framework: str = "paddle",
    threads: int | None = None,
    memory_limit: int | None = None,
    progress: Progress = None,
    observer: Observer | None = None,
) -> Generator[tuple[str, Any], None, None]:
    """`(name, tensor)` pairs in natural order, read ahead by up to `threads` threads within `memory_limit` bytes.

    Each tensor is the caller's to keep and to write to. One that is larger than the limit is read on its own.
    Closing or dropping the iterator ends its threads and closes its files.
    """
    named = in_order(tensors)
    wrap = _wrapper(framework, named)
    filler = Filler(observer)
    pipeline = Pipeline(named, filler, threads=threads, memory_limit=memory_limit)

    def pairs() -> Generator[tuple[str, Any], None, None]:
        total = sum(tensor.nbytes for _, tensor in named)
        with filler, reporting(progress, "Loading", total) as advance, closing(pipeline.in_order()) as batches:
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
    progress: Progress = None,
) -> dict[str, Any]:
    """All the tensors, in natural order, each owning its memory: on the CPU, or on a Paddle `device` ("gpu:0")."""
    named = in_order(tensors)
    wrap = _wrapper(framework, named)
    with Filler() as filler:
        if (place := _place(framework, device)) is None:
            made = [filler.empty_like(tensor) for _, tensor in named]
        else:
            made, wrap = [paddle_side().empty(tensor.shape, tensor.dtype, place) for _, tensor in named], _same
        fill([(*item, out) for item, out in zip(named, made, strict=True)], filler, threads, progress)
    return {name: wrap(out) for (name, _), out in zip(named, made, strict=True)}


def load_into(
    target: Any, tensors: Mapping[str, Any], *, threads: int | None = None, progress: Progress = None
) -> None:
    """Fill a `paddle.nn.Layer`, or a mapping of Paddle tensors or NumPy arrays, in place.

    Names, shapes and types must all agree, which is checked before any byte moves. Tied parameters need only one
    of their names. Those built under `paddle.LazyGuard` are allocated on the current device.
    """
    matched = match(target, in_order(tensors))
    with Filler() as filler:
        fill(matched, filler, threads, progress)


def _same(value: Any) -> Any:
    return value


def _wrapper(framework: str, named: Sequence[tuple[str, LazyTensor]]) -> Callable[[Array], Any]:
    if framework == "numpy":
        return _same
    if framework != "paddle":
        raise LoaderError(f'framework must be "paddle" or "numpy", not {framework!r}')
    for name, tensor in named:
        paddle_side().check_supported(name, tensor.dtype)
    wrap: Callable[[Array], Any] = paddle_side().from_numpy
    return wrap


def _place(framework: str, device: Any) -> Any:
    """The Paddle place to allocate on, or None for host memory."""
    if device is None or (isinstance(device, str) and device == "cpu"):
        return None
    if framework == "numpy":
        raise LoaderError(f'NumPy arrays cannot be on device {device!r}; pass framework="paddle"')
    place = paddle_side().place_of(device)
    return None if paddle_side().is_host(place) else place
