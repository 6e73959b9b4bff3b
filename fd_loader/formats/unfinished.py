"""What a failed download leaves: something else under the file's name, or zeros in a preallocated file.

A model may have zeros too, and either kind may be stored as holes. But a model's are whole tensors, rows or columns,
and a download stops wherever it happens to be.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from fd_loader.errors import LoaderError
from fd_loader.host.libc import PAGE
from fd_loader.storage.files import File, opened
from fd_loader.tensor.lazy import LazyTensor, View

Tensors = Mapping[str, LazyTensor]

_GLANCE = 64  # bytes that show whether values are dense
_SLACK = 16  # zero bytes that values next to a run may have by chance
_LEAST_LOST = 512
_LEAST_GAP = 64 << 10  # downloaders fetch larger chunks than this
_TABLES = ("lm_head.weight", "embed_tokens.weight")
_MLP = 3  # matrices; an expert that was pruned is zero as a whole
_MOST_HOLES = 4096
_MOST_RUNS = 64  # the longest are looked at


def impostor(start: bytes) -> str | None:
    """What is wrong with a file that did not parse, if its first bytes tell."""
    if not start:
        return "is empty; download it again"
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the file itself; run `git lfs pull`"
    if start.lstrip(b"\xef\xbb\xbf \t\r\n").lower().startswith((b"<!doctype", b"<html", b"<head", b"<?xml")):
        return "is an HTML or XML page, probably a server's error message; download it again"
    if not start.strip(b"\0"):
        return "starts with zeros, as an unfinished download does; download it again"
    return None


@contextmanager
def weights_file(path: Path, read: Callable[[Path], Tensors]) -> Iterator[tuple[File, BinaryIO, dict[str, Any]]]:
    """Open a file for a format to parse, and to put its tensors into the dict. `read` does all that again."""
    tensors: dict[str, Any] = {}
    with opened(path, list_tensors=read, check_zeros=_ZerosInReads(path, read)) as (file, stream):
        yield file, stream, tensors
        for run in _zero_runs(stream.fileno(), file):
            _check(stream.fileno(), file, run, tensors, was_read=False)


class _ZerosInReads:
    """Opening sees only holes and a file's end. Zeros that were really written elsewhere show when they are read."""

    def __init__(self, path: Path, read: Callable[[Path], Tensors]) -> None:
        self._path, self._tensors = path.absolute(), cache(read)
        self._meant: dict[int, range] = {}  # for each thread, the last run that it judged

    def __call__(self, offset: int) -> None:
        if offset not in self._meant.get(thread := threading.get_ident(), ()):
            with opened(self._path) as (file, stream):
                run = _zeros_around(stream.fileno(), file, offset)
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


class Zeros(NamedTuple):
    start: int
    stop: int
    has_hole: bool
    """Whether some were never written, or were taken out by a tool that makes files sparse."""


def _zero_runs(descriptor: int, file: File) -> list[Zeros]:
    """Those around the file's holes, and one at its end. For most files this is one system call."""
    holes = sorted(islice(_holes(descriptor, file.size), _MOST_HOLES), key=lambda hole: hole.start - hole.stop)
    seeds = holes[:_MOST_RUNS]
    if file.size > PAGE and not file.tail.strip(b"\0"):
        seeds.append(Zeros(file.size, file.size, False))
    runs: list[Zeros] = []
    for start, stop, has_hole in seeds:
        if not any(run.start <= start and stop <= run.stop for run in runs):
            runs.append(_zeros_around(descriptor, file, start, stop, has_hole))
    return [run for run in runs if run.stop - run.start >= PAGE]


def _zeros_around(descriptor: int, file: File, start: int, stop: int = 0, has_hole: bool = False) -> Zeros:
    return Zeros(_edge(descriptor, start, 0), _edge(descriptor, max(start, stop), file.size), has_hole)


def _holes(descriptor: int, size: int) -> Iterator[Zeros]:
    """Space that is reserved and not yet written counts too. A file system that cannot tell reports none."""
    stop = 0
    with suppress(OSError):
        while stop < size and stop <= (start := os.lseek(descriptor, stop, os.SEEK_HOLE)) < size:
            stop = size
            with suppress(OSError):  # no data follows
                stop = os.lseek(descriptor, start, os.SEEK_DATA)
            yield Zeros(start, stop, True)


def _edge(descriptor: int, inside: int, limit: int) -> int:
    """Where the zeros end on the way from `inside` to `limit`. Far from `inside`, pages are only sampled."""
    origin, forward = inside, inside < limit
    while inside != limit:
        skip = max(0, min(abs(inside - origin) // 8, abs(limit - inside) - PAGE))
        count = min(PAGE, abs(limit - inside))
        near, far = (inside + skip, inside + skip + count) if forward else (inside - skip, inside - skip - count)
        page = os.pread(descriptor, count, min(near, far))
        rest = len(page.lstrip(b"\0") if forward else page.rstrip(b"\0"))
        if not rest:
            inside = far
        elif skip:
            origin, limit = inside, far
        else:
            return far - rest if forward else far + rest
    return limit
