"""The parts in which destinations that exist already are filled, in an order that reads each source once."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from fd_loader.pipeline import pieces
from fd_loader.tensor.lazy import LazyTensor

Job = tuple[str, LazyTensor, Any]
"""A name, its tensor, and the destination to fill."""


class Window(NamedTuple):
    """A slab of a job's tensor, or a block of its columns."""

    job: Job
    offset: int
    """The byte of the row-major tensor at which it starts."""
    tensor: LazyTensor

    @property
    def is_whole(self) -> bool:
        return self.tensor is self.job[1]

    @property
    def is_contiguous(self) -> bool:
        width = self.tensor.shape[-1:]
        return width == self.job[1].shape[-1:] or self.tensor.nbytes == width[0] * self.tensor.dtype.itemsize

    @property
    def slices(self) -> tuple[slice, ...]:
        corner = np.unravel_index(self.offset // self.tensor.dtype.itemsize, self.job[1].shape)
        return tuple(slice(int(at), int(at) + size) for at, size in zip(corner, self.tensor.shape, strict=True))


def windows(jobs: Sequence[Job], size: int | None) -> Iterator[Window]:
    """Of about `size` bytes, or else whole tensors.

    Large tensors that start at the same stored byte, as an embedding and its tied head do, are cut alike and take
    turns. What they share is then held a window at a time.
    """
    twins: defaultdict[tuple[int, int], list[Job]] = defaultdict(list)
    for job in jobs:
        if job[1].nbytes > pieces.PANEL:
            twins[_start(job[1])].append(job)
    groups = {id(job): group for group in twins.values() if len(group) > 1 for job in group}
    for job in jobs:
        if (group := groups.get(id(job))) is None:
            yield from _cut(job, size) if size else [Window(job, 0, job[1])]
        elif job is group[0]:
            turns = (_cut(each, size or pieces.PANEL // 2) for each in group)
            yield from heapq.merge(*turns, key=lambda window: _start(window.tensor)[1])


def _cut(job: Job, size: int) -> Iterator[Window]:
    return (Window(job, *part) for part in pieces.located_slabs(job[1], size, columns=True))


def _start(tensor: LazyTensor) -> tuple[int, int]:
    view = next(tensor.views())
    return id(view.source), view.offset
