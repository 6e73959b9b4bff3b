"""Cutting tensors into pieces of a size that suits a thread, a request to storage, or a buffer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import cast

from fd_loader.host.memory import Array, MiB, raw
from fd_loader.storage.files import File
from fd_loader.storage.reader import even_step
from fd_loader.tensor.dtypes import BYTE
from fd_loader.tensor.lazy import Concat, LazyTensor, View
from fd_loader.tensor.sources import Output

PIECE = 4 * MiB
"""Large enough for storage to reach its speed and for Python's share to vanish; small enough for the CPU's cache."""

PANEL = 64 * MiB
"""The most that is held at once to avoid reading a transposed matrix again for each of its slabs."""

GAP = 256 << 10
"""Reading through a smaller gap is cheaper than another request."""

Piece = tuple[View, Array]


def pieces(tensor: LazyTensor, out: Array, run_size: int = PIECE) -> Iterable[Piece]:
    """Views that together fill `out`, each with its window. A view of a file is one request, of at most `PIECE`.

    Bytes that are read as they lie are cut into equal runs of at most `run_size`.
    """
    run_size = run_size if run_size < PIECE else PIECE
    if type(tensor) is View and 0 < out.nbytes <= run_size and tensor.is_verbatim:  # a checkpoint may have a million
        return [(tensor, out)]
    return _pieces(tensor, out, run_size)


def _pieces(tensor: LazyTensor, out: Array, run_size: int) -> Iterator[Piece]:
    for view, window in tensor.placed(out):
        if not window.size:
            continue
        if isinstance(view.source, Output):
            yield view, window
        elif not (view.is_verbatim and window.flags.c_contiguous):
            order = storage_order(view)
            yield from _strided(cast(View, view.permute(*order)), window.transpose(order))
        elif window.nbytes <= run_size:
            yield view, window
        else:
            data = raw(window)
            step = even_step(len(data), run_size)
            for start in range(0, len(data), step):
                run = data[start : start + step]
                yield View(view.source, view.offset + start, run.shape, BYTE), run


def storage_order(view: View) -> list[int]:
    return sorted(range(view.ndim), key=view.strides.__getitem__, reverse=True)


def _strided(view: View, out: Array) -> Iterator[Piece]:
    """Cut along the axis that is slowest in the source, so that each piece lies in one short run of it."""
    axis = next((axis for axis, size in enumerate(view.shape) if size > 1), None)
    if axis is None or not (stride := view.strides[axis]):
        yield view, out
        return
    size, extent = view.shape[axis], view.extent
    gap = stride - (extent - (size - 1) * stride)
    if extent <= PIECE and gap < GAP and (stride <= GAP or extent - view.nbytes < GAP * size):
        yield view, out
        return
    # The run of `step` indices is `step` strides less the last one's gap, which is negative where they overlap.
    step = 1 if gap >= GAP or extent <= PIECE else max(1, (PIECE + min(gap, 0)) // stride)
    step -= step % 32 if step > 32 else 0  # whole tiles for the transposing kernel
    before = (slice(None),) * axis
    for start in range(0, size, step):
        stop = min(start + step, size)
        yield from _strided(cast(View, view.narrow(axis, start, stop)), out[(*before, slice(start, stop))])


def slabs(tensor: LazyTensor, size: int = PIECE) -> Iterator[LazyTensor]:
    """Consecutive row-major parts of about `size` bytes, for destinations that are filled a buffer at a time."""
    axis = next((axis for axis, length in enumerate(tensor.shape) if length > 1), None)
    if axis is None or tensor.nbytes <= size:
        yield tensor
    elif isinstance(tensor, Concat) and tensor.axis == axis:
        for part in tensor.parts:
            yield from slabs(part, size)
    else:
        length, step = tensor.shape[axis], slab_length(tensor, axis, size)
        for start in range(0, length, step):
            part = tensor.narrow(axis, start, min(start + step, length))
            yield from slabs(part, size) if step == 1 else [part]


def slab_length(tensor: LazyTensor, axis: int, size: int = PIECE) -> int:
    """How many indices of `axis` to take at a time: `size` bytes' worth, or more where each cut repeats work."""
    target = size if all(_cuts_cheaply(view, axis) for view in tensor.views()) else max(size, PANEL)
    return max(1, target // (tensor.nbytes // tensor.shape[axis]))


def _cuts_cheaply(view: View, axis: int) -> bool:
    """Whether the parts of a cut along `axis` read and compute no more than the whole does."""
    if not isinstance(view.source, File):
        return not isinstance(view.source, Output)
    return all(view.strides[axis] >= s for s, size in zip(view.strides, view.shape, strict=True) if size > 1)
