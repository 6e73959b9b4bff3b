"""What filling tensors will ask of storage, worked out without reading."""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable

from fd_loader.pipeline.pieces import GAP, storage_order
from fd_loader.storage.files import File
from fd_loader.tensor.lazy import LazyTensor, View, file_views


class Footprint:
    """The runs of files that some tensors are read from. Few loads ask, so they are found on the first question."""

    def __init__(self, tensors: Iterable[LazyTensor]) -> None:
        self._tensors = list(tensors)  # a generator would keep alive all that it draws from
        self._lock = threading.Lock()
        self._edges: dict[File, list[int]] | None = None

    def covers(self, file: File, start: int, stop: int) -> bool:
        with self._lock:
            if self._edges is None:
                self._edges = _edges(self._tensors)
        edges = self._edges.get(file, [])
        following = bisect_right(edges, start)
        return following % 2 == 1 and stop <= edges[following]


def bytes_read(tensors: Iterable[LazyTensor]) -> int:
    """Their bytes, and the short gaps between the rows of a cut."""
    return sum(_requested(view) for _, view in file_views(tensors))


def _requested(view: View) -> int:
    if view.is_verbatim or 0 in view.shape:
        return view.nbytes
    run, runs = view.stored.itemsize, 1
    for axis in reversed(storage_order(view)):
        size, stride = view.shape[axis], view.strides[axis]
        if runs == 1 and stride - run < GAP:
            run += (size - 1) * stride
        else:
            runs *= size
    return run * runs


def _edges(tensors: Iterable[LazyTensor]) -> dict[File, list[int]]:
    """The starts and stops of each file's runs, in turn. A view that skips part of its extent counts for nothing."""
    edges: defaultdict[File, list[int]] = defaultdict(list)
    for file, view in sorted(file_views(tensors), key=lambda found: found[1].offset):
        if _requested(view) >= view.extent:
            own, stop = edges[file], view.offset + view.extent
            if own and view.offset <= own[-1]:
                own[-1] = max(own[-1], stop)
            else:
                own += view.offset, stop
    return edges
