"""Finding a file's long runs of zeros without reading it: those around its holes, and one at its end."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

from fd_loader.host.libc import PAGE
from fd_loader.storage.files import File

_MOST_HOLES = 4096
_MOST_RUNS = 64  # the longest are looked at


class Zeros(NamedTuple):
    start: int
    stop: int
    has_hole: bool
    """Whether some were never written, or were taken out by a tool that makes files sparse."""


def zero_runs(descriptor: int, file: File) -> list[Zeros]:
    """For most files this is one system call, which moves the descriptor's position."""
    holes = sorted(islice(_holes(descriptor, file.size), _MOST_HOLES), key=lambda hole: hole.start - hole.stop)
    seeds = holes[:_MOST_RUNS]
    if file.size > PAGE and not file.tail.strip(b"\0"):
        seeds.append(Zeros(file.size, file.size, False))
    runs: list[Zeros] = []
    for start, stop, has_hole in seeds:
        if not any(run.start <= start and stop <= run.stop for run in runs):
            runs.append(zeros_around(descriptor, file, start, stop, has_hole))
    return [run for run in runs if run.stop - run.start >= PAGE]


def zeros_around(descriptor: int, file: File, start: int, stop: int = 0, has_hole: bool = False) -> Zeros:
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
