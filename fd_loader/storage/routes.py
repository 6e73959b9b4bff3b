"""The `io` setting: whether files are read past the page cache, and which way the bytes went."""

from __future__ import annotations

import os
from collections import Counter

from fd_loader.errors import LoaderError

IO_VARIABLE = "FD_LOADER_IO"
IO_CHOICES = ("auto", "direct", "buffered")


class Routes:
    """A checked setting, and a count of the bytes read under it. Pass one as `io` to learn the route afterwards."""

    def __init__(self, io: IO = None) -> None:
        choice = (os.environ.get(IO_VARIABLE) or "auto") if io is None else io
        self.io: str = choice.io if isinstance(choice, Routes) else choice
        self.taken: Counter[str] = choice.taken if isinstance(choice, Routes) else Counter(direct=0, buffered=0)
        if self.io not in IO_CHOICES:
            name = IO_VARIABLE if io is None else "io"
            raise LoaderError(f'{name} must be "auto", "direct" or "buffered", not {choice!r:.80}')

    def __str__(self) -> str:
        """Such as "direct 98%, buffered 2%"."""
        shares = [f"{route} {count / self.taken.total():.0%}" for route, count in (+self.taken).most_common()]
        return ", ".join(shares) or "nothing read"


IO = str | Routes | None
