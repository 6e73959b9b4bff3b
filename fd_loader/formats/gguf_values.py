"""The values of packed GGUF tensors, by the `gguf` package, a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from fd_loader.errors import LoaderError
from fd_loader.host.forks import postponing_forks
from fd_loader.host.memory import Array
from fd_loader.kernels.copying import copy
from fd_loader.pipeline.filler import Filler
from fd_loader.tensor.block_types import NARROW_FLOATS, BlockType, block_type, check_rows
from fd_loader.tensor.dtypes import BYTE, FLOAT32, DType
from fd_loader.tensor.lazy import LazyTensor, compute, concat

_TILE = 2 << 20  # values
_BLOCKS_IN_ROW = 256  # the package loops in Python over groups of rows, so it is given long ones


def dequantized(tensor: LazyTensor, dtype: DType = FLOAT32) -> LazyTensor:
    """A packed tensor's values, lazily. Any other tensor is left alone."""
    if not (block := block_type(tensor.dtype)):
        return tensor
    if block in NARROW_FLOATS:
        raise LoaderError(f"{block.name} is no GGUF type, and means nothing without its scales; load it packed")
    check_rows(tensor)
    return _tiled(tensor, block, dtype)


def _tiled(packed: LazyTensor, block: BlockType, dtype: DType) -> LazyTensor:
    shape = (*packed.shape[:-1], packed.shape[-1] * block.values)
    count, rows = math.prod(shape), packed.shape[0]
    if count <= _TILE:
        scratch = packed.nbytes + 2 * count * FLOAT32.itemsize
        return compute(partial(_unpack, _decoder(block), packed), [packed], [(shape, dtype)], scratch)[0]
    if rows == 1:
        return _tiled(packed.select(0, 0), block, dtype).unsqueeze(0)
    step = max(1, _TILE * rows // count)
    return concat([_tiled(packed.narrow(0, row, min(row + step, rows)), block, dtype) for row in range(0, rows, step)])


def _unpack(decode: Callable[[Array], Array], packed: LazyTensor, filler: Filler, out: Array) -> None:
    blocks = filler.fetch(packed)
    rows = blocks.reshape(-1, math.gcd(blocks.size, _BLOCKS_IN_ROW))
    with np.errstate(over="ignore"):  # the format defines its values in float32, infinite ones too
        values = decode(rows.view(BYTE))
    copy(values.reshape(out.shape), out)


@cache
def _decoder(block: BlockType) -> Callable[[Array], Array]:
    try:
        with postponing_forks:
            import gguf
    except ImportError:
        raise LoaderError(f"dequantizing {block.name} needs the extra `fd_loader[gguf]`") from None
    try:
        decode = partial(gguf.dequantize, qtype=gguf.GGMLQuantizationType(block.number))
        decode(np.zeros((1, block.nbytes), BYTE))
    except (NotImplementedError, ValueError):
        raise LoaderError(
            f"the installed gguf package cannot dequantize {block.name}; upgrade it, or load the tensor packed"
        ) from None
    return decode
