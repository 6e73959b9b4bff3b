"""Filling arrays from lazy tensors, on the calling thread."""

from __future__ import annotations

import math
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import Executor
from operator import itemgetter
from types import TracebackType

import numpy as np

from fd_loader.host.memory import Allocator, Array, Buffers, MiB, raw
from fd_loader.kernels.cast_checks import CastOverflowError
from fd_loader.kernels.copying import copy
from fd_loader.pipeline.footprint import Footprint
from fd_loader.pipeline.pieces import PIECE, Piece, pieces
from fd_loader.storage.files import File
from fd_loader.storage.reader import Observer, Reader
from fd_loader.tensor.lazy import LazyTensor, View, file_views
from fd_loader.tensor.sources import Computation, Output

_SMALL = 512 << 10  # views below this share a request with their neighbours in the file
_BRIEF = 128 << 10  # a shorter copy keeps the GIL: winning it back from sixteen threads would take longer
_NEAR = 256  # bytes between neighbours; a pickle puts about this much between its arrays
_KEPT = 96 * MiB
_LONG = 8192 * MiB  # ending a watch takes the kernel some 15 ms, which a shorter load would notice


class Filler:
    """What the threads of one load share: open files, memory, and computed results that are still to be asked for."""

    def __init__(
        self, observer: Observer | None = None, *, allocator: Allocator | None = None, pool: Executor | None = None
    ) -> None:
        self.allocator = allocator or Allocator()
        self.reader = Reader(self.allocator, observer)
        self.pool = pool
        self._staging = Buffers(self.allocator, PIECE)
        self._lock = threading.Lock()
        self._running: dict[Computation, threading.Lock] = {}
        self._kept: dict[tuple[Computation, int], Array] = {}
        self._kept_bytes = 0

    def __enter__(self) -> Filler:
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, trace: TracebackType | None) -> None:
        try:
            if kind is None:
                self.reader.guard.check_all()
        finally:
            self.close()

    def close(self) -> None:
        self.reader.guard.close()
        self.reader.close()
        self.allocator.close()
        self._staging.clear()
        self._kept.clear()

    def watch(self, tensors: Collection[LazyTensor], beyond: int | None = None) -> None:
        """Have these tensors' files watched, if they come to enough bytes for a long load."""
        if sum(tensor.nbytes for tensor in tensors) > (beyond or _LONG):
            self.reader.guard.watch(file for file, _ in file_views(tensors))

    def expect(self, tensors: Iterable[LazyTensor]) -> None:
        """Say what is about to be filled, which lets a read fetch its neighbours' bytes with its own."""
        self.reader.wanted = Footprint(tensors).covers

    def empty_like(self, tensor: LazyTensor) -> Array:
        return self.allocator.empty(tensor.shape, tensor.dtype)

    def fetch(self, tensor: LazyTensor) -> Array:
        """The tensor as a new, contiguous array."""
        out = self.empty_like(tensor)
        self.fill(tensor, out)
        return out

    def fill(self, tensor: LazyTensor, out: Array) -> None:
        self.fill_pieces(pieces(tensor, out))

    def fill_pieces(self, work: Iterable[Piece]) -> None:
        spans: defaultdict[File, list[tuple[int, int, Piece]]] = defaultdict(list)
        for piece in work:
            view, out = piece
            source = view.source
            if not isinstance(source, File):
                if isinstance(source, Output):
                    self._compute(source, view, out)
                else:
                    _place(view, view.over(source), out)
            else:
                spans[source].append((view.offset, view.offset + view.extent, piece))
        for file, group in spans.items():
            self._read_spans(file, group)
            self.reader.confirm(file)

    def _read_spans(self, file: File, spans: list[tuple[int, int, Piece]]) -> None:
        spans.sort(key=itemgetter(0))
        start = stop = 0
        neighbours: list[Piece] = []
        for offset, end, piece in spans:
            if end - offset >= _SMALL:
                self._read(file, offset, end, [piece])
            elif neighbours and offset <= stop + _NEAR and end <= start + PIECE:
                neighbours.append(piece)
                stop = end if end > stop else stop
            else:
                if neighbours:
                    self._read(file, start, stop, neighbours)
                start, stop, neighbours = offset, end, [piece]
        if neighbours:
            self._read(file, start, stop, neighbours)

    def _read(self, file: File, start: int, stop: int, work: list[Piece]) -> None:
        """One request, straight into the destinations if they can take it as it lies."""
        if plain := _end_to_end(start, work):
            if len(work) == 1:
                self.reader.read(file, start, raw(work[0][1]))
                return
            if self.reader.scatter(file, start, stop, [out for _, out in work]):
                return
        with self._staging.lend(stop - start) as staging:
            self.reader.read(file, start, staging)
            for view, out in work:
                if plain and out.nbytes < _BRIEF:
                    raw(out).data[:] = staging.data[view.offset - start :][: out.nbytes]
                else:
                    _place(view, view.over(staging, start), out)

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
            with np.errstate(over="call", call=_refuse_overflow):  # in what the computation has NumPy work out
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
            while self._kept and self._kept_bytes + result.nbytes > _KEPT:
                self._kept_bytes -= self._kept.pop(next(iter(self._kept))).nbytes
            self._kept[key] = result
            self._kept_bytes += result.nbytes


def _place(piece: View, stored: Array, out: Array) -> None:
    try:
        copy(stored, out)
    except CastOverflowError as error:
        error.piece = piece
        raise


def _refuse_overflow(kind: str, flags: int) -> None:
    raise CastOverflowError("a value that is computed from it overflows its type; use a type with a wider range")


def _end_to_end(offset: int, work: list[Piece]) -> bool:
    for view, out in work:
        if view.offset != offset or not (view.is_verbatim and out.flags.c_contiguous):
            return False
        offset += out.nbytes
    return True


def _size(computation: Computation, index: int) -> int:
    shape, dtype = computation.outputs[index]
    return math.prod(shape) * dtype.itemsize
