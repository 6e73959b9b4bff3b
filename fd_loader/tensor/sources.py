"""Bytes that are computed on demand. The other places that a view can lie in are files and arrays."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fd_loader.tensor.dtypes import DType

if TYPE_CHECKING:
    from fd_loader.tensor.lazy import LazyTensor

Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Computation:
    """One tile of work: `function(filler, *outputs)` fetches its inputs and fills contiguous output arrays."""

    function: Callable[..., None]
    inputs: tuple[LazyTensor, ...]
    outputs: tuple[tuple[Shape, DType], ...]
    scratch: int
    """The bytes of working memory that it needs besides its outputs."""


@dataclass(frozen=True, eq=False)
class Output:
    computation: Computation
    index: int
