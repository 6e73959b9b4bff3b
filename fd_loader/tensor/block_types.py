"""GGML's block types and safetensors' floats of under a byte, as dtypes whose element is one whole block.

A `Q4_0` matrix of `[out, in]` values has shape `(out, in // 32)`. No index falls inside a block, so no cut can.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from fd_loader.errors import LoaderError
from fd_loader.tensor.dtypes import BYTE, E8M0, DType
from fd_loader.tensor.lazy import Concat, LazyTensor, View


class BlockType(NamedTuple):
    """`values` neighbours in a row are packed into `nbytes` bytes. `number` is what GGUF calls the type."""

    name: str
    number: int
    values: int
    nbytes: int

    @property
    def dtype(self) -> DType:
        return np.dtype([(self.name, BYTE, (self.nbytes,))])


BLOCK_TYPES = (
    BlockType("Q4_0", 2, 32, 18),
    BlockType("Q4_1", 3, 32, 20),
    BlockType("Q5_0", 6, 32, 22),
    BlockType("Q5_1", 7, 32, 24),
    BlockType("Q8_0", 8, 32, 34),
    BlockType("Q8_1", 9, 32, 40),
    BlockType("Q2_K", 10, 256, 84),
    BlockType("Q3_K", 11, 256, 110),
    BlockType("Q4_K", 12, 256, 144),
    BlockType("Q5_K", 13, 256, 176),
    BlockType("Q6_K", 14, 256, 210),
    BlockType("Q8_K", 15, 256, 292),
    BlockType("IQ2_XXS", 16, 256, 66),
    BlockType("IQ2_XS", 17, 256, 74),
    BlockType("IQ3_XXS", 18, 256, 98),
    BlockType("IQ1_S", 19, 256, 50),
    BlockType("IQ4_NL", 20, 32, 18),
    BlockType("IQ3_S", 21, 256, 110),
    BlockType("IQ2_S", 22, 256, 82),
    BlockType("IQ4_XS", 23, 256, 136),
    BlockType("IQ1_M", 29, 256, 56),
    BlockType("TQ1_0", 34, 256, 54),
    BlockType("TQ2_0", 35, 256, 66),
    BlockType("MXFP4", 39, 32, 17),
    BlockType("NVFP4", 40, 64, 36),
    BlockType("Q1_0", 41, 128, 18),
)
NARROW_FLOATS = (BlockType("F4", -1, 2, 1), BlockType("F6_E2M3", -1, 4, 3), BlockType("F6_E3M2", -1, 4, 3))
"""Not GGUF's. Like FP8, they mean nothing without scales that are stored apart."""
_BY_FIELDS = {block.dtype.names: block for block in (*BLOCK_TYPES, *NARROW_FLOATS)}


def block_type(dtype: DType) -> BlockType | None:
    """The block type of a packed tensor's dtype, and None for any other dtype."""
    return _BY_FIELDS.get(dtype.names)


def travels_as_bytes(dtype: DType) -> bool:
    """Paddle has no block types, nor one for the exponents that scale MXFP4 and MXFP8."""
    return dtype == E8M0 or bool(block_type(dtype))


def as_bytes(tensor: LazyTensor) -> LazyTensor:
    """A tensor that `travels_as_bytes`, with its rows as uint8. Any other is left alone."""
    if not travels_as_bytes(tensor.dtype):
        return tensor
    if isinstance(tensor, Concat):
        return Concat([as_bytes(part) for part in tensor.parts], tensor.axis)
    (view,) = tensor.views()
    if view.stored == E8M0:
        return view.reinterpret(BYTE)
    check_rows(view)
    shape = (*view.shape[:-1], view.shape[-1] * view.dtype.itemsize)
    *outer, last = view.strides  # the last is 0 in padding
    return View(view.source, view.offset, shape, BYTE, None if view.is_verbatim else (*outer, min(last, 1)))


def check_rows(packed: LazyTensor) -> None:
    """Blocks run along the last axis. Moving that axis reorders blocks, which is no transpose of the values."""
    for view in packed.views():
        if not view.shape or (view.shape[-1] > 1 and view.strides[-1] not in (0, view.dtype.itemsize)):
            raise LoaderError(f"the last axis of the packed {packed} was moved; dequantize it before transposing")
