"""Finding the tensor in which a cast overflowed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

from fd_loader.errors import LoaderError
from fd_loader.kernels.copying import CastOverflowError
from fd_loader.pipeline.pieces import storage_order
from fd_loader.storage.files import File
from fd_loader.tensor.lazy import LazyTensor, View


@contextmanager
def naming_overflows(named: Iterable[tuple[str, LazyTensor]]) -> Iterator[None]:
    """Threads fill pieces that have no names, so the name is looked for only once a piece has failed."""
    try:
        yield
    except CastOverflowError as error:
        if piece := error.piece:
            for name, view in chain(_delivered(piece, named), _stored(piece)):
                if view.nbytes and _is_part(piece, view):
                    raise LoaderError(f"{name}: {error}") from None
        raise


def _delivered(piece: View, named: Iterable[tuple[str, LazyTensor]]) -> Iterator[tuple[str, View]]:
    for name, tensor in named:
        yield from (
            (name, view) for view in tensor.views() if view.source is piece.source and view.dtype == piece.dtype
        )


def _stored(piece: View) -> Iterator[tuple[str, View]]:
    """A lone tensor is read without a name, but its file has one for it."""
    if isinstance(file := piece.source, File) and file.list_tensors:
        yield from ((name, view) for name, view in file.list_tensors(file.path).items() if isinstance(view, View))


def _is_part(piece: View, view: View) -> bool:
    ends = piece.offset, piece.offset + piece.extent - piece.stored.itemsize
    return all(_has_element_at(view, offset) for offset in ends)


def _has_element_at(view: View, offset: int) -> bool:
    """Extents do not tell: the tensors that were cut from the columns of one matrix interleave."""
    if (rest := offset - view.offset) < 0:
        return False
    for axis in storage_order(view):
        if stride := view.strides[axis]:
            rest -= min(rest // stride, view.shape[axis] - 1) * stride
    return not rest
