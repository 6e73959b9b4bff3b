"""The interface through which all stored bytes come. A kind of storage is a `Blob` and its `Reader`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

from fd_loader.host.libc import PAGE
from fd_loader.host.memory import Allocator, Array
from fd_loader.storage.routes import Routes


class Blob(ABC):
    """A stored run of bytes, such as a file, as it was when its header was read. It holds nothing open."""

    request_size: ClassVar[int]
    """The most to ask for at once."""
    gap_size: ClassVar[int]
    """Reading through a shorter gap between a tensor's rows is quicker than making another request."""

    @property
    @abstractmethod
    def size(self) -> int: ...

    @property
    @abstractmethod
    def version(self) -> Hashable:
        """A value that changes whenever the bytes do."""

    @staticmethod
    @abstractmethod
    def new_reader(allocator: Allocator, routes: Routes) -> Reader: ...


class Reader(ABC):
    """Reads all the blobs of one kind for one load, from any number of threads."""

    waits = True
    """Whether reads are waiting for storage at present, so that more threads than cores would help."""

    @abstractmethod
    def read_into(self, blob: Any, offset: int, out: Array) -> None:
        """Fill the contiguous bytes `out` from `offset` on, with one request."""

    @abstractmethod
    def confirm(self, blob: Any) -> None:
        """Raise unless the blob is still at its version. Bytes that were read are handed out only after this."""

    def scatter(self, blob: Any, start: int, stop: int, outs: Sequence[Array]) -> bool:
        """Fill several contiguous arrays in turn with one request, or give False to have them copied from a buffer."""
        return False

    def read_rows(self, blob: Any, offset: int, out: Array, row: int, stride: int) -> None:
        """As `read_into`, where only `row` bytes of each `stride` are wanted now, and the whole range again later."""
        self.read_into(blob, offset, out)

    def watch(self, blob: Any) -> None:  # noqa: B027
        """Note that this blob is about to be read."""

    def close(self, succeeded: bool) -> None:  # noqa: B027
        """Release what is held open. After a load that succeeded, this may still raise that a blob has changed."""


def even_step(size: int, most: int) -> int:
    """A whole number of pages, up to `most` bytes, that cuts `size` bytes into the fewest and most equal runs."""
    step = -(-size // -(-size // most))
    return min(most, step + -step % PAGE)
