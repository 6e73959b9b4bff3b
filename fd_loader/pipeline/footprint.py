"""What filling tensors will ask of storage, worked out without reading."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from operator import itemgetter
from typing import NamedTuple

from fd_loader.pipeline.pieces import storage_order
from fd_loader.storage.blob import Blob
from fd_loader.tensor.lazy import LazyTensor, View, with_inputs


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
