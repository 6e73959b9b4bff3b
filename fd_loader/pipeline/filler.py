"""Filling arrays from lazy tensors, on the calling thread."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import Any

import numpy as np

from fd_loader.host.memory import Allocator, Array, MiB, raw
from fd_loader.kernels.copying import CastOverflowError, copy
from fd_loader.pipeline.pieces import Request, requests
from fd_loader.pipeline.shared_reads import SharedReads, spans, views_by_blob
from fd_loader.storage.blob import Blob, Reader
from fd_loader.storage.routes import Routes
from fd_loader.tensor.lazy import Computation, LazyTensor, Output, View

Observer = Callable[[Any, int, Array], None]
"""Called on the reading thread with the blob, the offset and the bytes of each finished read."""

_MOST_KEPT = 96 * MiB  # of computed results that are still to be asked for


class Filler:
    """What the threads of one load share: readers, memory, and computed results that are still to be asked for."""

    def __init__(
        self, observer: Observer | None = None, *, io: str | None = None, allocator: Allocator | None = None
    ) -> None:
        self.routes = Routes(io)
        self.allocator = allocator or Allocator()
        self._readers: dict[type[Blob], Reader] = {}
        self._observer = observer
        self._shared = SharedReads((), self.allocator)
        self._lock = threading.Lock()
        self._running: dict[Computation, threading.Lock] = {}
        self._kept: dict[tuple[Computation, int], Array] = {}
        self._kept_bytes = 0

    def __enter__(self) -> Filler:
        return self

    def __exit__(self, kind: type[BaseException] | None, *error: object) -> None:
        self.close(succeeded=kind is None)

    def close(self, succeeded: bool = False) -> None:
        self.allocator.close()
        self._kept.clear()
        self.expect(())
        with ExitStack() as closing:
            for reader in self._readers.values():
                closing.callback(reader.close, succeeded)

    @property
    def waits(self) -> bool:
        """Whether reads are waiting for storage at present."""
        return any(reader.waits for reader in list(self._readers.values()))

    def expect(self, tensors: Iterable[LazyTensor]) -> None:
        """Say what is about to be filled. Its blobs are watched, and bytes that several tensors need are read once."""
        for blob in (views := views_by_blob(tensors)):
            self._reader(blob).watch(blob)
        self._shared = SharedReads(spans(views, least_views=2), self.allocator)

    def empty_like(self, tensor: LazyTensor) -> Array:
        return self.allocator.empty(tensor.shape, tensor.dtype)

    def fetch(self, tensor: LazyTensor) -> Array:
        """The tensor as a new, contiguous array."""
        out = self.empty_like(tensor)
        self.fill(tensor, out)
        return out

    def fill(self, tensor: LazyTensor, out: Array) -> None:
        self.serve(requests([(tensor, out)]))

    def serve(self, work: Iterable[Request]) -> None:
        blobs = set()
        for request in work:
            if isinstance(source := request.source, Blob):
                for rest in self._fill_shared(source, request):
                    self._read_pieces(source, rest)
                blobs.add(source)
            elif isinstance(source, Output):
                self._compute(source, *request.pieces[0])
            else:
                _distribute(request, source)
        for blob in blobs:
            self._reader(blob).confirm(blob)

    def _fill_shared(self, blob: Blob, request: Request) -> Iterable[Request]:
        """Fill the pieces whose bytes other tensors need too, and give the requests for the rest."""
        if blob not in (shared := self._shared).spans:
            return [request]
        rest = []
        for view, out in request.pieces:
            if (held := shared.find(blob, view)) is None:
                rest.append((view, out))
            else:
                stored = shared.get(blob, held, view, self._read)
                _place(view, self._read_rows(blob, view) if stored is None else stored, out)
        return requests(rest)

    def _read_rows(self, blob: Blob, view: View) -> Array:
        """A piece's stored elements, without the bytes between its rows. An observer is shown whole ranges."""
        data = self.allocator.buffer(view.extent)
        stride, rows = max((pair for pair in zip(view.strides, view.shape, strict=True) if pair[1] > 1), default=(0, 1))
        row = len(data) if self._observer else len(data) - (rows - 1) * stride
        self._reader(blob).read_rows(blob, view.offset, data, row, stride)
        if self._observer:
            self._observer(blob, view.offset, data)
        return view.over(data, view.offset)

    def _read_pieces(self, blob: Blob, request: Request) -> None:
        """One request, straight into the destinations if they can take the bytes as they lie."""
        start, stop, outs = request.start, request.stop, [out for _, out in request.pieces]
        plain = _end_to_end(request)
        if plain and len(outs) == 1:
            self._read(blob, start, raw(outs[0]))
        elif self._observer or not (plain and self._reader(blob).scatter(blob, start, stop, outs)):
            self._read(blob, start, staging := self.allocator.buffer(stop - start))
            _distribute(request, staging)

    def _read(self, blob: Blob, offset: int, out: Array) -> None:
        self._reader(blob).read_into(blob, offset, out)
        if self._observer:
            self._observer(blob, offset, out)

    def _reader(self, blob: Blob) -> Reader:
        kind = type(blob)
        return self._readers.get(kind) or self._readers.setdefault(kind, blob.new_reader(self.allocator, self.routes))

    def _compute(self, source: Output, view: View, out: Array) -> None:
        """Run a computation unless its result is kept from a run for another of its outputs, or another window."""
        computation, wanted = source.computation, source.index
        whole = view.is_verbatim and view.nbytes == _size(computation, wanted)
        with self._running.setdefault(computation, threading.Lock()):
            result = self._take((computation, wanted))
            if result is None:
                in_place = whole and out.flags.c_contiguous
                outputs = [
                    out.reshape(shape) if in_place and index == wanted else self.allocator.empty(shape, dtype)
                    for index, (shape, dtype) in enumerate(computation.outputs)
                ]
                self._run(computation, view, outputs)
                for index, output in enumerate(outputs):
                    if index != wanted:
                        self._keep((computation, index), output)
                if in_place:
                    return
                result = outputs[wanted]
            if view.nbytes // view.dtype.itemsize < result.size:
                self._keep((computation, wanted), result)
        _place(view, view.over(raw(result)), out)

    def _run(self, computation: Computation, piece: View, outputs: list[Array]) -> None:
        try:
            with np.errstate(over="call", call=_refuse_overflow):  # catches overflows in NumPy arithmetic
                computation.function(self, *outputs)
        except CastOverflowError as error:
            error.piece = piece
            raise

    def _take(self, key: tuple[Computation, int]) -> Array | None:
        with self._lock:
            result = self._kept.pop(key, None)
            self._kept_bytes -= 0 if result is None else result.nbytes
            return result

    def _keep(self, key: tuple[Computation, int], result: Array) -> None:
        self._take(key)
        with self._lock:
            while self._kept and self._kept_bytes + result.nbytes > _MOST_KEPT:
                self._kept_bytes -= self._kept.pop(next(iter(self._kept))).nbytes
            self._kept[key] = result
            self._kept_bytes += result.nbytes


def _distribute(request: Request, data: Array) -> None:
    for view, out in request.pieces:
        _place(view, view.over(data, request.start), out)


def _place(piece: View, stored: Array, out: Array) -> None:
    try:
        copy(stored, out)
    except CastOverflowError as error:
        error.piece = piece
        raise


def _refuse_overflow(kind: str, flags: int) -> None:
    raise CastOverflowError("a value that is computed from it overflows its type; use a type with a wider range")


def _end_to_end(request: Request) -> bool:
    offset = request.start
    for view, out in request.pieces:
        if view.offset != offset or not (view.is_verbatim and out.flags.c_contiguous):
            return False
        offset += out.nbytes
    return True


def _size(computation: Computation, index: int) -> int:
    shape, dtype = computation.outputs[index]
    return math.prod(shape) * dtype.itemsize
