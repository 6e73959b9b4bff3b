"""Reading once what several tensors of a load need: a fused matrix that is stored apart, or one that is used twice."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections.abc import Callable, Iterable

from fd_loader.host.memory import Allocator, Array, MiB
from fd_loader.pipeline.footprint import Span
from fd_loader.storage.blob import Blob
from fd_loader.tensor.lazy import View

_MOST_HELD = 128 * MiB  # a span that does not fit within this is read again for each of its tensors


class _Held:
    """A span's bytes, from the first request for any of them until its views have all been filled."""

    def __init__(self, span: Span) -> None:
        self.start, self.stop = span.start, span.stop
        self.bytes_left = sum(view.stored_bytes for _, view in span.views)
        self.data: Array | None = None
        self.locks: dict[int, threading.Lock] = {}
        self.chunks_read: set[int] = set()


class SharedReads:
    def __init__(self, spans: Iterable[Span], allocator: Allocator) -> None:
        self._allocator = allocator
        self._lock = threading.Lock()
        self._room = _MOST_HELD
        self.spans: dict[Blob, list[_Held]] = {}
        for span in spans:
            # The parts of one tensor share their requests anyway, and long gaps are not worth reading.
            if len({number for number, _ in span.views}) > 1 and span.bytes_read() == span.stop - span.start:
                self.spans.setdefault(span.blob, []).append(_Held(span))

    def get(self, blob: Blob, view: View, read: Callable[[Blob, int, Array], None]) -> Array | None:
        """The view's stored elements, if they lie in a span that is held. Whoever first needs a chunk reads it."""
        following = bisect_right(candidates := self.spans[blob], view.offset, key=lambda held: held.start)
        held = candidates[following - 1]
        if not following or view.offset + view.extent > held.stop or (data := self._use(held, view)) is None:
            return None
        start, step = view.offset - held.start, blob.request_size
        for chunk in range(start - start % step, start + view.extent, step):
            with held.locks.setdefault(chunk, threading.Lock()):
                if chunk not in held.chunks_read:
                    read(blob, held.start + chunk, data[chunk : chunk + step])
                    held.chunks_read.add(chunk)
        return view.over(data, held.start)

    def _use(self, held: _Held, view: View) -> Array | None:
        with self._lock:
            if held.data is None and held.bytes_left > 0 and held.stop - held.start <= self._room:
                held.data = self._allocator.pages(held.stop - held.start)
                self._room -= len(held.data)
            data = held.data
            held.bytes_left -= view.stored_bytes
            if held.bytes_left <= 0 and data is not None:
                held.data = None
                self._room += len(data)
            return data
