"""What filling tensors will ask of storage, and reading once what several of them need, as a fused matrix's parts."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from fd_loader.host.memory import Allocator, Array, MiB
from fd_loader.pipeline.pieces import storage_order
from fd_loader.storage.blob import Blob
from fd_loader.tensor.lazy import LazyTensor, View, with_inputs

_MOST_HELD = 128 * MiB  # each tensor reads its own rows of a span that finds no room within this


class Span(NamedTuple):
    """A range of a blob, and the views that overlap or interleave in it, each with a number for its tensor."""

    blob: Blob
    start: int
    stop: int
    views: list[tuple[int, View]]

    def bytes_read(self) -> int:
        separately = [_requested(view, self.blob.gap_size) for _, view in self.views]
        return min(self.stop - self.start, sum(separately))


def views_by_blob(tensors: Iterable[LazyTensor]) -> dict[Blob, list[tuple[int, int, View]]]:
    """Each view that filling these tensors reads, after its offset and a number for its tensor."""
    found: defaultdict[Blob, list[tuple[int, int, View]]] = defaultdict(list)
    for number, views in enumerate(with_inputs(tensors)):
        for view in views:
            if isinstance(view.source, Blob) and 0 not in view.shape:
                found[view.source].append((view.offset, number, view))
    return found


def spans(found: dict[Blob, list[tuple[int, int, View]]], least_views: int = 1) -> Iterator[Span]:
    for blob, placed in found.items():
        placed.sort(key=itemgetter(0))
        first = stop = 0
        for following, (offset, _, view) in enumerate(placed, 1):
            stop = max(stop, offset + view.extent)
            if following == len(placed) or placed[following][0] >= stop:
                if following - first >= least_views:
                    yield Span(blob, placed[first][0], stop, [each[1:] for each in placed[first:following]])
                first = following


def bytes_read(tensors: Iterable[LazyTensor]) -> int:
    """Their bytes, and the short gaps between the rows of a cut. What several of them need counts once."""
    return sum(span.bytes_read() for span in spans(views_by_blob(tensors)))


def _requested(view: View, gap_size: int) -> int:
    run, runs = view.stored.itemsize, 1
    for axis in reversed(storage_order(view)):
        size, stride = view.shape[axis], view.strides[axis]
        if runs == 1 and stride - run < gap_size:
            run += (size - 1) * stride
        else:
            runs *= size
    return run * runs


class Held:
    """A span's bytes, from the first request for any of them until its views have all been filled."""

    def __init__(self, span: Span) -> None:
        self.start, self.stop = span.start, span.stop
        self.bytes_left = sum(view.stored_bytes for _, view in span.views)
        self.data: Array | None = None
        self.begun = False
        self.locks: dict[int, threading.Lock] = {}
        self.chunks_read: set[int] = set()


class SharedReads:
    def __init__(self, spans: Iterable[Span], allocator: Allocator) -> None:
        self._allocator = allocator
        self._lock = threading.Lock()
        self._room = _MOST_HELD
        self.spans: dict[Blob, list[Held]] = {}
        for span in spans:
            # The parts of one tensor share their requests anyway, and long gaps are not worth reading.
            if len({number for number, _ in span.views}) > 1 and span.bytes_read() == span.stop - span.start:
                self.spans.setdefault(span.blob, []).append(Held(span))

    def find(self, blob: Blob, view: View) -> Held | None:
        """The span that several tensors share, and in which this view lies."""
        following = bisect_right(candidates := self.spans[blob], view.offset, key=lambda held: held.start)
        held = candidates[following - 1]
        return held if following and view.offset + view.extent <= held.stop else None

    def get(self, blob: Blob, held: Held, view: View, read: Callable[[Blob, int, Array], None]) -> Array | None:
        """The view's stored elements, unless its span has found no room. Whoever first needs a chunk reads it."""
        if (data := self._use(held, view)) is None:
            return None
        start, step = view.offset - held.start, blob.request_size
        for chunk in range(start - start % step, start + view.extent, step):
            with held.locks.setdefault(chunk, threading.Lock()):
                if chunk not in held.chunks_read:
                    read(blob, held.start + chunk, data[chunk : chunk + step])
                    held.chunks_read.add(chunk)
        return view.over(data, held.start)

    def _use(self, held: Held, view: View) -> Array | None:
        with self._lock:
            if not held.begun and held.stop - held.start <= self._room:
                held.data = self._allocator.pages(held.stop - held.start)
                self._room -= len(held.data)
            data, held.begun = held.data, True
            held.bytes_left -= view.stored_bytes
            if held.bytes_left <= 0 and data is not None:
                held.data = None
                self._room += len(data)
            return data
