"""Telling a download that stopped in a preallocated file from tensors that are meant to be zero.

Both are zeros, and either may be stored as holes. But a model's zeros are whole tensors, rows or columns, and a
download stops wherever it happens to be.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any, BinaryIO

from fd_loader.errors import LoaderError
from fd_loader.host.libc import PAGE
from fd_loader.storage.files import File, opened
from fd_loader.storage.zeros import Zeros, zero_runs, zeros_around
from fd_loader.tensor.lazy import LazyTensor, View

Tensors = Mapping[str, LazyTensor]

_GLANCE = 64  # bytes that show whether values are dense
_SLACK = 16  # zero bytes that values next to a run may have by chance
_LEAST_LOST = 512
_LEAST_GAP = 64 << 10  # downloaders fetch larger chunks than this
_TABLES = ("lm_head.weight", "embed_tokens.weight")
_MLP = 3  # matrices; an expert that was pruned is zero as a whole


@contextmanager
def weights_file(path: Path, read: Callable[[Path], Tensors]) -> Iterator[tuple[File, BinaryIO, dict[str, Any]]]:
    """Open a file for a format to parse, and to put its tensors into the dict. `read` does all that again."""
    tensors: dict[str, Any] = {}
    with opened(path, list_tensors=read, check_zeros=_ZerosInReads(path, read)) as (file, stream):
        yield file, stream, tensors
        for run in zero_runs(stream.fileno(), file):
            _check(stream.fileno(), file, run, tensors, was_read=False)


class _ZerosInReads:
    """Opening sees only holes and a file's end. Zeros that were really written elsewhere show when they are read."""

    def __init__(self, path: Path, read: Callable[[Path], Tensors]) -> None:
        self._path, self._tensors = path.absolute(), cache(read)
        self._meant: dict[int, range] = {}  # for each thread, the last run that it judged

    def __call__(self, offset: int) -> None:
        if offset not in self._meant.get(thread := threading.get_ident(), ()):
            with opened(self._path) as (file, stream):
                run = zeros_around(stream.fileno(), file, offset)
                if run.stop - run.start >= _LEAST_GAP or run.stop == file.size:
                    _check(stream.fileno(), file, run, self._tensors(self._path), was_read=True)
            self._meant[thread] = range(run.start, run.stop)


def _check(descriptor: int, file: File, run: Zeros, tensors: Tensors, was_read: bool) -> None:
    """A file that is a header and zeros may be meant for planning, so only reading it is refused."""
    stored = (
        (name, view) for name, view in tensors.items() if isinstance(view, View) and isinstance(view.source, File)
    )
    views = {name: view for name, view in stored if view.is_verbatim and view.nbytes}
    spans = ((view.offset, view.offset + view.nbytes, name) for name, view in views.items())
    if not (touched := sorted(span for span in spans if span[0] < run.stop and run.start < span[1])):
        return
    whole = {name: views[name] for start, stop, name in touched if run.start <= start and stop <= run.stop}
    first, last = touched[0][2], touched[-1][2]
    if len(whole) == len(views):
        refused = was_read and (_no_model_has(whole, at_end=True) or any(name.endswith(_TABLES) for name in whole))
    else:
        refused = _is_gap(descriptor, file, run, views[first], views[last], whole)
    if refused:
        raise LoaderError(
            f"{file.path} is an unfinished download: its bytes {run.start} to {run.stop} are zeros, "
            f"from {first:.200} on; download it again"
        )


def _is_gap(descriptor: int, file: File, run: Zeros, first: View, last: View, whole: Mapping[str, View]) -> bool:
    at_end, crosses = run.stop == file.size, first is not last
    on_page = -run.start % PAGE < _SLACK  # downloaders work in chunks of whole pages
    for view, position, step in ((first, run.start, -1), (last, run.stop, 1)):
        # A vector has no rows to go by, and may be padded. One of indices, such as `g_idx`, starts with zeros.
        suspect = (crosses and (view.ndim > 1 or view.dtype.kind not in "iu")) or (
            view.ndim > 1 and (at_end or (on_page and run.stop % PAGE < _SLACK))
        )
        if suspect and _breaks_a_row(descriptor, view, position, step):
            return True
    starts_within = first.offset < run.start < first.offset + first.nbytes - _SLACK
    if starts_within and on_page and any(view.ndim > 1 for view in whole.values()):
        return True
    # A download would stop and resume exactly between tensors only by chance, and a model's zeros always do.
    ends_within = last.offset + _SLACK < run.stop < last.offset + last.nbytes
    return (starts_within or (run.has_hole and (at_end or ends_within))) and _no_model_has(whole, at_end)


def _breaks_a_row(descriptor: int, view: View, position: int, step: int) -> bool:
    """Whether dense values meet the zeros in mid-row at `position`. `step` is the way to the values, 1 or -1."""
    row = view.shape[-1] * view.dtype.itemsize if view.ndim else view.nbytes
    before, after = position - view.offset, view.offset + view.nbytes - position
    lost, kept = (after, before) if step < 0 else (before, after)
    if kept <= 0 or lost < _LEAST_LOST or lost % row < _SLACK:
        return False

    def is_dense(at: int, count: int) -> bool:
        data = os.pread(descriptor, abs(count), min(at, at + count))
        return 4 * data.count(0) <= 3 * len(data)

    # If the neighbouring row has zeros in the same columns, they are padding.
    return is_dense(position, step * min(kept, _GLANCE)) and (
        kept < row or is_dense(position + step * row, -step * min(lost % row, _GLANCE))
    )


def _no_model_has(zero: Mapping[str, View], at_end: bool) -> bool:
    """Whether these neighbours are too much to be zero. A norm alone may be, if it is centred on zero as Gemma's."""
    weights = {name: view.ndim for name, view in zero.items() if name.endswith("weight")}
    matrices = sum(ndim > 1 for ndim in weights.values())
    has_norm = any(ndim == 1 and "norm" in name for name, ndim in weights.items())
    return matrices > 0 if has_norm else at_end and matrices > _MLP
