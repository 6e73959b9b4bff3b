"""The error raised for bad input, and helpers that word errors and logs."""

from __future__ import annotations

import logging
from collections.abc import Iterable

_NEXT_LINE = "\n  "


class LoaderError(ValueError):
    """A checkpoint, an option or a destination that cannot be loaded as asked."""

    def __init__(self, message: str = "") -> None:
        super().__init__(printable_message(message))


class WriteError(LoaderError):
    """A destination that is read-only, full or failing."""


def printable(text: str) -> str:
    """The text with its control characters spelt out. Names come from checkpoints, and could drive a terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def printable_message(text: str) -> str:
    """A message may go on in indented lines, which cannot pass for messages of their own."""
    return _NEXT_LINE.join(map(printable, text.split(_NEXT_LINE)))


def logger(name: str) -> logging.Logger:
    """A module's logger, whose records are `printable_message`s whatever handlers the host has."""

    def escape(record: logging.LogRecord) -> bool:
        if not (message := record.getMessage()).isprintable():
            record.msg, record.args = printable_message(message), ()
        return True

    (log := logging.getLogger(name)).addFilter(escape)
    return log


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, and how many more there are."""
    words = [str(item) for item in items]
    shown = ", ".join(words[:most])
    return shown if len(words) <= most else f"{shown} and {len(words) - most} more"


class os_errors:
    """Report a failed system call as a `LoaderError` that says what was being done, and to which file."""

    def __init__(self, action: str, path: object, offset: int | None = None) -> None:
        self._action, self._path, self._offset = action, path, offset

    def __enter__(self) -> None: ...

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError):
            place = self._path if self._offset is None else f"{self._path} at byte {self._offset}"
            fault = WriteError if self._action == "write" else LoaderError
            raise fault(f"cannot {self._action} {place}: {error.strerror or error}") from error
