"""One progress bar for each node."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from fd_loader.host.forks import postponing_forks

Advance = Callable[[int], object]
Progress = bool | Advance | None
"""True or False shows or hides the bar, and None shows it on a node's first rank. A function replaces the bar."""


def first_on_node() -> bool:
    return os.environ.get("PADDLE_LOCAL_RANK", os.environ.get("PADDLE_RANK_IN_NODE", "0")) == "0"


@contextmanager
def reporting(progress: Progress, label: str, total: int) -> Iterator[Advance]:
    """A function that any thread may call with the bytes it has just finished."""
    if callable(progress):
        yield progress
        return
    if not (first_on_node() if progress is None else progress):
        yield lambda count: None
        return

    with postponing_forks:
        from tqdm import tqdm

    class Bar(tqdm):  # type: ignore[misc]
        monitor_interval = 0  # the monitor is a thread that outlives the bar

    Bar.set_lock(lock := threading.RLock())
    interval = 0.1 if sys.stderr.isatty() else 2.0  # a log keeps every redraw
    with Bar(total=total, desc=label, unit="B", unit_scale=True, mininterval=interval, miniters=1) as bar:

        def advance(count: int) -> None:
            with lock:
                bar.update(count)

        yield advance
