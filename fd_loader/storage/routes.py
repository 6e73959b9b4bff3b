"""The `io` setting: whether files are read past the page cache, and which way the bytes went."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from fd_loader.errors import LoaderError

IO_VARIABLE = "FD_LOADER_IO"
IO_CHOICES = ("auto", "direct", "buffered")

_enclosing: ContextVar[Routes | None] = ContextVar("routes", default=None)


class Routes:
    """A setting, and the bytes read under it. The default is an enclosing `reading` block's, then FD_LOADER_IO."""

    def __init__(self, io: str | None = None) -> None:
        enclosing = _enclosing.get()
        default = enclosing.io if enclosing else os.environ.get(IO_VARIABLE) or "auto"
        self.io: str = default if io is None else io
        self.taken: dict[str, int] = enclosing.taken if enclosing else {"direct": 0, "buffered": 0}
        if self.io not in IO_CHOICES:
            name = IO_VARIABLE if io is None else "io"
            raise LoaderError(f'{name} must be "auto", "direct" or "buffered", not {self.io!r:.80}')

    def __str__(self) -> str:
        """Such as "direct 98%, buffered 2%"."""
        total = sum(self.taken.values())
        shares = [f"{route} {count / total:.0%}" for route, count in self.taken.items() if count]
        return ", ".join(shares) or "nothing read"


@contextmanager
def reading(io: str | None) -> Iterator[Routes]:
    """The setting for all loads that this thread begins within the block, and the count of their bytes."""
    routes = Routes(io)
    routes.taken = dict.fromkeys(routes.taken, 0)
    token = _enclosing.set(routes)
    try:
        yield routes
    finally:
        _enclosing.reset(token)
