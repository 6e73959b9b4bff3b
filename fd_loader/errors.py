"""The error raised for bad input, and helpers that word it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class LoaderError(ValueError):
    """A checkpoint, an option or a destination that cannot be loaded as asked."""


class WriteError(LoaderError):
    """A destination that is read-only, full or failing."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """The first few items, and how many more there are."""
    words = [str(item) for item in items]
    shown = ", ".join(words[:most])
    return shown if len(words) <= most else f"{shown} and {len(words) - most} more"


@contextmanager
def os_errors(action: str, path: object) -> Iterator[None]:
    """Report a failed system call as a `LoaderError` that says what was being done, and to which file."""
    try:
        yield
    except OSError as error:
        kind = WriteError if action == "write" else LoaderError
        raise kind(f"cannot {action} {path}: {error.strerror or error}") from error
