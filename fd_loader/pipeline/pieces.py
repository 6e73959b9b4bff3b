"""Cutting tensors into pieces of a size that suits a thread, a request to storage, or a buffer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import cast

from fd_loader.host.memory import Array, MiB, raw
from fd_loader.storage.blob import Blob, even_step
from fd_loader.tensor.dtypes import BYTE
from fd_loader.tensor.lazy import Concat, LazyTensor, Output, Source, View

PIECE = 4 * MiB
"""A thread's unit of work: large enough for Python's overhead to vanish, and small enough for the CPU's cache."""

PANEL = 64 * MiB
"""The most that is held at once to avoid reading a transposed matrix again for each of its slabs."""

_JOINED_BELOW = 512 << 10  # a smaller view shares a request with its neighbours in storage

Piece = tuple[View, Array]
"""A view, and the window of an array that it fills."""


@dataclass(slots=True)
class Request:
    """A range of a source that is fetched at once, and the pieces that are filled from it."""

    source: Source
    start: int
    stop: int
    pieces: list[Piece]


def requests(work: Iterable[tuple[LazyTensor, Array]]) -> Iterator[Request]:
    """What fills these arrays. Pieces that interleave in storage, as a fused matrix's parts do, share a request."""
    stored: defaultdict[Blob, list[Piece]] = defaultdict(list)
    for tensor, out in work:
        for piece in _pieces(tensor, out):
            if isinstance(source := piece[0].source, Blob):
                stored[source].append(piece)
            else:
                yield Request(source, 0, piece[0].extent, [piece])
    for blob, pieces in stored.items():
        last, limit, small = Request(blob, -1, -1, []), 0, False
        for piece in sorted(pieces, key=lambda piece: piece[0].offset):
            start, stop = piece[0].offset, piece[0].offset + piece[0].extent
            if stop <= limit and (start < last.stop or (small and start == last.stop > stop - _JOINED_BELOW)):
                last.pieces.append(piece)
                last.stop = max(last.stop, stop)
            else:
                if last.pieces:
                    yield last
                last, limit = Request(blob, start, stop, [piece]), start + blob.request_size
                small = stop - start < _JOINED_BELOW
        yield last


def _pieces(tensor: LazyTensor, out: Array) -> Iterator[Piece]:
    """Views that together fill `out`, each short enough for one request."""
    for view, window in tensor.placed(out):
        if not window.size:
            continue
        source = view.source
        most, gap_size = (source.request_size, source.gap_size) if isinstance(source, Blob) else (PIECE, PIECE)
        plain = view.is_verbatim and window.flags.c_contiguous
        if (plain and window.nbytes <= most) or isinstance(source, Output):
            yield view, window
        elif plain:
            data = raw(window)
            step = even_step(len(data), most)
            for start in range(0, len(data), step):
                run = data[start : start + step]
                yield View(source, view.offset + start, run.shape, BYTE), run
        else:
            order = storage_order(view)
            yield from _strided(cast(View, view.permute(*order)), window.transpose(order), most, gap_size)


def storage_order(view: View) -> list[int]:
    """The axes, from the one with the longest stride to the one with the shortest."""
    return sorted(range(view.ndim), key=view.strides.__getitem__, reverse=True)


def _strided(view: View, out: Array, most: int, gap_size: int) -> Iterator[Piece]:
    """Cut along the axis with the longest stride, so that each piece lies in one short run of the source.

    The cuts depend on that stride and not on a row's length, so all the parts of a fused matrix are cut alike.
    """
    axis = next((axis for axis, size in enumerate(view.shape) if size > 1), None)
    if axis is None or not (stride := view.strides[axis]):
        yield view, out
        return
    size, extent = view.shape[axis], view.extent
    gap = stride - (extent - (size - 1) * stride)  # between two rows; negative where they overlap
    fits = extent + max(gap, 0) <= most
    if fits and gap < gap_size and (stride <= gap_size or extent - view.stored_bytes < gap_size * size):
        yield view, out
        return
    step = 1 if gap >= gap_size or fits else max(1, (most + min(gap, 0)) // stride)
    step -= step % 32 if step > 32 else 0  # whole tiles for the transposing kernel
    before = (slice(None),) * axis
    for start in range(0, size, step):
        stop = min(start + step, size)
        window = out[(*before, slice(start, stop))]
        yield from _strided(cast(View, view.narrow(axis, start, stop)), window, most, gap_size)


def slabs(tensor: LazyTensor, size: int = PIECE) -> Iterator[LazyTensor]:
    """Consecutive row-major parts of about `size` bytes, for destinations that are filled a buffer at a time."""
    return (slab for _, slab in located_slabs(tensor, size))


def located_slabs(
    tensor: LazyTensor, size: int = PIECE, offset: int = 0, *, columns: bool = False
) -> Iterator[tuple[int, LazyTensor]]:
    """Each slab, after the byte of the tensor at which it starts.

    Every slab of a transposed matrix needs all of its source. With `columns`, a large one comes as blocks of columns.
    """
    axes = [axis for axis, length in enumerate(tensor.shape) if length > 1]
    if not axes or tensor.nbytes <= size:
        yield offset, tensor
        return
    axis, last = axes[0], tensor.ndim - 1
    parts: Iterable[LazyTensor]
    if isinstance(tensor, Concat) and tensor.axis == axis:
        parts = tensor.parts
    elif columns and axes[1:] == [last] and tensor.nbytes > PANEL and _is_transposed(tensor, axis):
        for start in range(0, width := tensor.shape[last], step := slab_length(tensor, last, PANEL // 2)):
            yield offset + start * tensor.dtype.itemsize, tensor.narrow(last, start, min(start + step, width))
        return
    else:
        length, step = tensor.shape[axis], slab_length(tensor, axis, size)
        parts = (tensor.narrow(axis, start, min(start + step, length)) for start in range(0, length, step))
        size = size if step == 1 else tensor.nbytes
    for part in parts:
        yield from located_slabs(part, size, offset, columns=columns)
        offset += part.nbytes


def slab_length(tensor: LazyTensor, axis: int, size: int = PIECE) -> int:
    """How many indices of `axis` to take at a time: `size` bytes' worth, or more where each cut repeats work."""
    each = tensor.nbytes // tensor.shape[axis]
    if all(_cuts_cheaply(view, axis) for view in tensor.views()):
        return 1 << max(1, size // each).bit_length() - 1  # a power of two, so that cuts of one source line up
    return max(1, max(size, PANEL) // each)


def _is_transposed(matrix: LazyTensor, rows: int) -> bool:
    views = list(matrix.views())
    return all(_cuts_cheaply(view, -1) for view in views) and not all(_cuts_cheaply(view, rows) for view in views)


def _cuts_cheaply(view: View, axis: int) -> bool:
    """Whether the parts of a cut along `axis` read and compute no more than the whole does."""
    if not isinstance(view.source, Blob):
        return not isinstance(view.source, Output)
    return all(view.strides[axis] >= s for s, size in zip(view.strides, view.shape, strict=True) if size > 1)
