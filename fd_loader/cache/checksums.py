"""The row-major blocks in which an entry's tensors are checksummed."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

from fd_loader.checkpoint.hashing import hash_bytes
from fd_loader.checkpoint.writing import SlabObserver
from fd_loader.host.memory import Array, raw
from fd_loader.pipeline.filler import Filler
from fd_loader.pipeline.pieces import located_slabs
from fd_loader.tensor.lazy import LazyTensor, compute, concat, from_array

Block = tuple[int, str]
"""A size in bytes, and a checksum."""

Cuts = tuple[tuple[int, int, int], ...]
"""The arguments of each `narrow` that leads from a tensor to one of its blocks."""

Read = Callable[[LazyTensor, str, Cuts, Filler, Array], None]
"""Fills an array with a block, given its checksum and its place."""


class Checksums:
    """Hashes each slab as it is written. Slabs may come in any order and from any thread."""

    def __init__(self, then: SlabObserver | None = None) -> None:
        self._then = then
        self._found: defaultdict[str, dict[int, Block]] = defaultdict(dict)

    def __call__(self, name: str, offset: int, slab: Array) -> None:
        for start, block in located_slabs(from_array(slab)):
            self._found[name][offset + start] = block.nbytes, hash_bytes(raw(slab)[start : start + block.nbytes])
        if self._then:
            self._then(name, offset, slab)

    def of(self, name: str) -> list[Block]:
        return [block for _, block in sorted(self._found[name].items())]


def tiles(tensor: LazyTensor, sizes: Sequence[int]) -> bool:
    """Whether blocks of these sizes make up the tensor, each of them whole rows within one row of the axis above."""
    if sum(sizes) != tensor.nbytes:
        return False
    if len(sizes) == 1 or not tensor.nbytes:
        return True
    rows = [math.prod(tensor.shape[axis:]) * tensor.dtype.itemsize for axis in range(tensor.ndim + 1)]
    levels, start = list(pairwise(rows)), 0
    for size in sizes:
        if not any(start % row == size % row == 0 and 0 < size <= above - start % above for above, row in levels):
            return False
        start += size
    return True


def in_blocks(tensor: LazyTensor, blocks: Sequence[Block], read: Read) -> LazyTensor:
    """Cut a tensor again into the blocks that it was hashed in, from sizes that `tiles` accepts."""
    return _cut(tensor, deque(blocks), read, ()) if tensor.nbytes else tensor


def _cut(view: LazyTensor, blocks: deque[Block], read: Read, cuts: Cuts) -> LazyTensor:
    if blocks[0][0] == view.nbytes:
        run = partial(read, view, blocks.popleft()[1], cuts)
        return compute(run, [view], [(view.shape, view.dtype)], scratch=0)[0]
    axis = next(axis for axis, length in enumerate(view.shape) if length > 1)
    row, parts, start = view.nbytes // view.shape[axis], [], 0
    while start < view.shape[axis]:
        cut = (axis, start, start := start + max(1, blocks[0][0] // row))
        parts.append(_cut(view.narrow(*cut), blocks, read, (*cuts, cut)))
    return concat(parts, axis)
